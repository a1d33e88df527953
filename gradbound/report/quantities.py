"""The quantities that the paper's tables print, as each reading gives them."""

import math
from dataclasses import dataclass

from gradbound.report.spread import Spread
from gradbound.report.study import Cell, Study

OURS = "theorem_3_6"
TABLE_1_BOUNDS = {
    "alquier": "Alquier",
    "germain": "Germain",
    "dziugaite_roy": "Dziugaite and Roy (0-1 risk)",
    OURS: "Ours (Theorem 3.6)",
}
TABLE_C1_QUANTITIES = {
    "test_loss": "test loss",
    "train_loss": "train loss",
    "complexity": "C(√m, p)",
}
TABLE_C2_QUANTITIES = {"mean_grad_norm": "mean ‖∇ₓℓ‖", "max_grad_norm": "max ‖∇ₓℓ‖"}


@dataclass(frozen=True)
class Measured:
    spread: Spread
    cell: Cell


def _first(found: list[tuple[Spread | None, Cell]]) -> Measured | None:
    """Of a sweep that the user added to an experiment, the run that follows the protocol."""
    measured = [Measured(spread, cell) for spread, cell in found if spread is not None]
    return min(measured, key=lambda entry: len(entry.cell.reduced), default=None)


def lam_of(cell: Cell, bound: str) -> float | None:
    return None if bound == "dziugaite_roy" else float(cell.first["m"])


def table_1_value(study: Study, reading: str, bound: str, **at: object) -> Measured | None:
    """The whole bound at λ = m; C/λ under a reading that has no posterior."""

    def value(cell: Cell) -> Spread | None:
        if cell.at["posterior"] != "none":
            return cell.part(bound, "log10_value", lam_of(cell, bound))
        return cell.complexity_over_m(bound)

    return _first([(value(cell), cell) for cell in study.cells("table_1", reading=reading, **at)])


def table_c1_value(study: Study, reading: str, quantity: str, **at: object) -> Measured | None:
    def value(cell: Cell) -> Spread | None:
        if quantity == "complexity":
            return cell.part(OURS, "log10_complexity", math.sqrt(cell.first["m"]))
        return cell.statistic(quantity)

    return _first([(value(cell), cell) for cell in study.cells("table_c1", reading=reading, **at)])


def table_c2_value(study: Study, reading: str, quantity: str, **at: object) -> Measured | None:
    def value(cell: Cell) -> Spread | None:
        norm = cell.statistic(quantity)
        return norm and norm.scaled(1 / study.conventions[reading]["gradient_norm_divisor"])

    return _first([(value(cell), cell) for cell in study.cells("table_c2", reading=reading, **at)])


def balance_value(study: Study, reading: str, quantity: str, **at: object) -> Measured | None:
    cells = study.cells("label_balance", reading=reading, **at)
    return _first([(cell.statistic(quantity), cell) for cell in cells])
