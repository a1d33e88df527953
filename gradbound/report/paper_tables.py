"""Tables 1, C.1 and C.2 and the label-balance check: the printed value beside each reading's."""

from collections.abc import Callable, Iterator
from typing import Any

from gradbound.bounds.kinds import CERTIFICATE, ESTIMATE
from gradbound.report import quantities
from gradbound.report.comparison import printed
from gradbound.report.quantities import Measured
from gradbound.report.study import Study, caveats, distinct
from gradbound.report.table import Table, Value

BALANCE_QUANTITIES = {"label_mean": "mean", "label_std": "std", "label_sampling_std": "noise"}
Lookup = Callable[..., Measured | None]


def _by_reading(study: Study, lookup: Lookup, quantity: str, at: dict[str, Any]) -> list[Value]:
    found = [lookup(study, reading, quantity, **at) for reading in study.readings]
    return [measured.spread if measured else None for measured in found]


def kind_of(quantity: str) -> str:
    if quantity == "dziugaite_roy":
        return CERTIFICATE
    return ESTIMATE if quantity in (*quantities.TABLE_1_BOUNDS, "complexity") else ""


def table_1(study: Study) -> Iterator[Table]:
    if not (cells := study.cells("table_1")):
        return
    rows: list[list[Value]] = [
        [
            *(at["dataset"], at["model"], label, kind_of(bound)),
            printed("table_1", at["dataset"], bound),
            *_by_reading(study, quantities.table_1_value, bound, at),
        ]
        for at in distinct(cells, "dataset", "model")
        for bound, label in quantities.TABLE_1_BOUNDS.items()
    ]
    caption = (
        "Bounds on the posterior's expected loss at λ = m, σ_p² = 0.01 and δ = 0.01. A reading "
        "without a posterior gives C/λ alone. Dziugaite and Roy's bound is on the 0-1 risk of its "
        f"own posterior, so it is not comparable with the others. {caveats(cells)}"
    )
    header = ["dataset", "model", "bound", "kind", "paper", *study.readings]
    yield Table("table_1", "Table 1", caption, header, rows)


def table_1_parts(study: Study) -> Iterator[Table]:
    cells = [cell for cell in study.cells("table_1") if cell.at["posterior"] != "none"]
    rows: list[list[Value]] = []
    for cell in cells:
        for bound in dict.fromkeys(row["bound"] for row in cell.first["rows"]):
            lam, m = quantities.lam_of(cell, bound), cell.first["m"]
            empirical, *per_example, value = (
                cell.part(bound, column, lam)
                for column in (
                    "empirical",
                    "log10_complexity",
                    "kl",
                    "confidence_term",
                    "log10_value",
                )
            )
            if value:
                names = [cell.at["dataset"], cell.at["reading"], bound, cell.rows(bound)[0]["kind"]]
                shares = [part and part.scaled(1 / m) for part in per_example]
                rows.append([*names, empirical, *shares, value, cell.part(bound, "held_out", lam)])
    if rows:
        caption = (
            "The parts of Table 1's bounds, and the other estimates of C, at λ = m. For Dziugaite "
            f"and Roy the loss is 0-1, and the held-out error stands beside it. {caveats(cells)}"
        )
        parts = ["E_q L_S", "C/m", "KL/m", "confidence/m", "whole bound", "held-out"]
        header = ["dataset", "reading", "bound", "kind", *parts]
        yield Table("table_1_parts", "Table 1, part by part", caption, header, rows)


def table_c1(study: Study) -> Iterator[Table]:
    if not (cells := study.cells("table_c1")):
        return
    rows: list[list[Value]] = [
        [
            *(at["dataset"], at["model"], label, kind_of(quantity)),
            printed("table_c1", at["dataset"], at["model"], quantity),
            *_by_reading(study, quantities.table_c1_value, quantity, at),
        ]
        for at in distinct(cells, "dataset", "model")
        for quantity, label in quantities.TABLE_C1_QUANTITIES.items()
    ]
    caption = (
        "ResNet18 with and without skip connections and BatchNorm: the loss at the SGD solution, "
        "and Theorem 3.6's estimate of C at λ = √m. 10^(a ± b) gives the mean and std of the "
        f"exponent. {caveats(cells)}"
    )
    header = ["dataset", "model", "quantity", "kind", "paper", *study.readings]
    yield Table("table_c1", "Table C.1", caption, header, rows)


def table_c2(study: Study) -> Iterator[Table]:
    if not (cells := study.cells("table_c2")):
        return
    rows: list[list[Value]] = [
        [
            *(at["dataset"], at["model"], str(at["depth"] or ""), label),
            printed("table_c2", at["dataset"], at["depth"], quantity),
            *_by_reading(study, quantities.table_c2_value, quantity, at),
        ]
        for at in distinct(cells, "dataset", "model", "depth")
        for quantity, label in quantities.TABLE_C2_QUANTITIES.items()
    ]
    divided = "".join(
        f"Under {name} the norms are divided by {divisor:g}, a fitted constant. "
        for name, conventions in study.conventions.items()
        if (divisor := conventions["gradient_norm_divisor"]) != 1
    )
    caption = (
        "Mean and maximum over examples of the input gradient's norm, averaged over prior draws. "
        f"{divided}{caveats(cells)}"
    )
    header = ["dataset", "model", "depth", "quantity", "paper", *study.readings]
    yield Table("table_c2", "Table C.2", caption, header, rows)


def label_balance(study: Study) -> Iterator[Table]:
    if not (cells := study.cells("label_balance")):
        return
    paper_std = f"≤ {printed('label_balance', 'largest_std')}"
    rows: list[list[Value]] = []
    for at in distinct(cells, "dataset", "model"):
        mean, std, noise = (
            _by_reading(study, quantities.balance_value, name, at) for name in BALANCE_QUANTITIES
        )
        paper_mean = printed("label_balance", "mean") if at["dataset"] == "cifar100" else None
        in_paper = at["dataset"] in ("cifar10", "cifar100")
        rows.append(
            [*at.values(), paper_mean, *mean, paper_std if in_paper else None, *std, *noise]
        )
    header = ["dataset", "model"] + [
        f"{source} {name}"
        for name in BALANCE_QUANTITIES.values()
        for source in ["paper"] * (name != "noise") + study.readings
    ]
    caption = (
        "Mean and std over labels of the class's mean loss at a draw from the prior. Noise is the "
        f"std that sampling the examples would give with balanced labels. {caveats(cells)}"
    )
    yield Table("label_balance", "Label balance", caption, header, rows)
