"""The paper's claims in words, each as a test of stored results under one reading."""

import itertools
import math
from collections.abc import Callable

from gradbound.bounds.logspace import format_log10
from gradbound.report import quantities
from gradbound.report.comparison import Finding, agrees, at_most, comparable, printed
from gradbound.report.quantities import OURS, Measured
from gradbound.report.study import Cell, Study, distinct

DEPTHS, NETS, PROTOCOL_VARIANCES = 5, 10, 8
STATED_VARIANCE = 0.01
MUCH_LARGER = 2


def _short(log10_value: float) -> str:
    return format_log10(log10_value, 3)


def _falls(values: list[float]) -> bool:
    return all(later < earlier for earlier, later in itertools.pairwise(values))


def _log10_mean(cell: Cell, statistic: str) -> float:
    spread = cell.statistic(statistic)
    return spread.log10_mean if spread else math.nan


def _figure_1(study: Study, reading: str, dataset: str, up_to: float) -> list[list[Cell]]:
    """The depths at each variance up to this value of the axis, or nothing if any is missing.

    A reading with no runs of its own reads another's curves against its own axis.
    """
    if reading not in study.conventions:
        return []
    cells = study.cells("figure_1", dataset=dataset)
    own = [cell for cell in cells if cell.at["reading"] == reading]
    cells = own or [cell for cell in cells if cell.at["reading"] == cells[0].at["reading"]]
    cells = [cell for cell in cells if cell.follows_protocol and cell.at["prior_variance"]]
    variances = sorted({cell.at["prior_variance"] for cell in cells})
    if len(cells) != DEPTHS * PROTOCOL_VARIANCES:
        return []
    limit = up_to**2 if study.conventions[reading]["variance_axis"] == "std" else up_to
    shown = [variance for variance in variances if variance <= limit * (1 + 1e-9)]
    return [[cell for cell in cells if cell.at["prior_variance"] == v] for v in shown]


def average_loss(study: Study, reading: str, dataset: str, entry: str) -> Finding | None:
    claim = printed("figure_1", entry)
    cells = [c for group in _figure_1(study, reading, dataset, claim["up_to"]) for c in group]
    if not cells:
        return None
    losses = [10 ** _log10_mean(cell, "mean_loss") for cell in cells]
    rule = at_most if entry == "loss_at_most" else agrees
    holds = all(rule(loss, claim["value"]) for loss in losses)
    return Finding(f"{min(losses):.3g} to {max(losses):.3g}", holds, cells)


def largest_loss(study: Study, reading: str, dataset: str) -> Finding | None:
    cells = [
        c
        for c in study.cells("table_1", reading=reading, dataset=dataset)
        if c.statistic("max_loss")
    ]
    if not cells:
        return None
    ratio = 10 ** (_log10_mean(cells[0], "max_loss") - _log10_mean(cells[0], "mean_loss"))
    return Finding(f"{ratio:.3g} times", ratio >= MUCH_LARGER, cells[:1])


def _gradient_order(
    study: Study, reading: str, dataset: str, test: Callable[[list[float]], bool]
) -> Finding | None:
    groups = _figure_1(study, reading, dataset, printed("figure_1", "loss_at_most", "up_to"))
    if not groups:
        return None
    holds = [test([_log10_mean(cell, "mean_grad_sq") for cell in group]) for group in groups]
    failing = [
        group[0].at["prior_variance"] for group, ok in zip(groups, holds, strict=True) if not ok
    ]
    text = f"at {sum(holds)} of {len(holds)} variances"
    text += f"; fails from {failing[0]:g}" if failing else ""
    return Finding(text, all(holds), [cell for group in groups for cell in group])


def linear_has_largest_gradient(study: Study, reading: str, dataset: str) -> Finding | None:
    return _gradient_order(study, reading, dataset, lambda norms: norms[0] > max(norms[1:]))


def deeper_has_smaller_gradient(study: Study, reading: str, dataset: str) -> Finding | None:
    return _gradient_order(study, reading, dataset, _falls)


def _figure_2(study: Study, reading: str, dataset: str) -> list[Cell]:
    cells = [
        cell
        for cell in study.cells("figure_2", reading=reading, dataset=dataset, posterior="none")
        if cell.at["prior_variance"] in (STATED_VARIANCE, None)
        and cell.first["m"] in cell.lambdas(OURS)
    ]
    return cells if len(cells) == DEPTHS and all(len(c.lambdas(OURS)) > 2 for c in cells) else []


def _curve(cell: Cell, column: str) -> dict[float, float]:
    spreads = {lam: cell.part(OURS, column, lam) for lam in cell.lambdas(OURS)}
    return {lam: spread.log10_mean for lam, spread in spreads.items() if spread}


def _minimum_near_m(cells: list[Cell], column: str) -> Finding | None:
    curves = [curve for cell in cells if len(curve := _curve(cell, column)) > 2]
    if not curves:
        return None
    m, best = cells[0].first["m"], [min(curve, key=curve.__getitem__) for curve in curves]
    holds = all(comparable(math.log10(lam), math.log10(m)) for lam in best)
    return Finding("at λ = " + ", ".join(f"{lam:.0f}" for lam in sorted(set(best))), holds, cells)


def complexity_least_at_m(study: Study, reading: str, dataset: str) -> Finding | None:
    return _minimum_near_m(_figure_2(study, reading, dataset), "log10_complexity")


def gap_least_at_m(study: Study, reading: str, dataset: str) -> Finding | None:
    cells = study.cells("figure_2", reading=reading, dataset=dataset, posterior="isotropic")
    return _minimum_near_m(cells, "log10_gap")


def deeper_has_smaller_complexity(study: Study, reading: str, dataset: str) -> Finding | None:
    if not (cells := _figure_2(study, reading, dataset)):
        return None
    at_m = [_curve(cell, "log10_complexity")[cell.first["m"]] for cell in cells]
    return Finding("C at λ = m: " + ", ".join(map(_short, at_m)), _falls(at_m), cells)


def deeper_allows_larger_lambda(study: Study, reading: str, dataset: str) -> Finding | None:
    if not (cells := _figure_2(study, reading, dataset)):
        return None
    curves = [_curve(cell, "log10_complexity") for cell in cells]
    largest = [max((lam for lam, log_c in c.items() if log_c <= 0), default=0.0) for c in curves]
    holds = largest == sorted(largest) and largest[-1] > largest[0]
    return Finding("C ≤ 1 up to λ = " + ", ".join(f"{lam:.0f}" for lam in largest), holds, cells)


def tighter_than(study: Study, reading: str, dataset: str, baseline: str) -> Finding | None:
    ours, other = (
        quantities.table_1_value(study, reading, b, dataset=dataset) for b in (OURS, baseline)
    )
    if not (ours and other):
        return None
    pair = ours.spread.log10_mean, other.spread.log10_mean
    return Finding(" against ".join(map(_short, pair)), pair[0] < pair[1], [ours.cell, other.cell])


def _balances(study: Study, reading: str, quantity: str, datasets: list[str]) -> list[Measured]:
    found = [
        quantities.balance_value(study, reading, quantity, **at)
        for dataset in datasets
        for at in distinct(study.cells("label_balance", dataset=dataset), "dataset", "model")
    ]
    measured = [entry for entry in found if entry]
    return measured if len(measured) >= NETS * len(datasets) else []


def label_std(study: Study, reading: str) -> Finding | None:
    if not (found := _balances(study, reading, "label_std", ["cifar10", "cifar100"])):
        return None
    largest = max(entry.spread.mean for entry in found)
    holds = at_most(largest, printed("label_balance", "largest_std"))
    return Finding(f"{largest:.3g}", holds, [entry.cell for entry in found])


def label_mean(study: Study, reading: str) -> Finding | None:
    if not (found := _balances(study, reading, "label_mean", ["cifar100"])):
        return None
    mean = sum(entry.spread.mean for entry in found) / len(found)
    holds = agrees(mean, printed("label_balance", "mean"))
    return Finding(f"{mean:.4g}", holds, [entry.cell for entry in found])


def _resnet(study: Study, reading: str, model: str, quantity: str) -> Measured | None:
    """A reading that trains nothing takes the losses of one that does."""
    if not study.cells("table_c1", reading=reading):
        return None
    readings = [reading] if quantity == "complexity" else [reading, *study.readings]
    found = (
        quantities.table_c1_value(study, r, quantity, dataset="cifar10", model=model)
        for r in readings
    )
    return next(filter(None, found), None)


def comparable_to_resnet(study: Study, reading: str, model: str) -> Finding | None:
    ratios, cells = [], []
    for quantity in quantities.TABLE_C1_QUANTITIES:
        variant, resnet = (_resnet(study, reading, name, quantity) for name in (model, "resnet18"))
        if not (variant and resnet):
            return None
        ratios.append(variant.spread.log10_mean - resnet.spread.log10_mean)
        cells += [variant.cell, resnet.cell]
    holds = all(comparable(ratio, 0) for ratio in ratios)
    return Finding("ratios " + ", ".join(map(_short, ratios)), holds, cells)


def plain_net_does_not_fit(study: Study, reading: str) -> Finding | None:
    if not (loss := _resnet(study, reading, "resnet18_noskip_nobn", "train_loss")):
        return None
    guessing = math.log10(math.log(loss.cell.first["classes"]))
    return Finding(
        f"train loss {loss.spread}", comparable(loss.spread.log10_mean, guessing), [loss.cell]
    )


def plain_net_reaches_rate_m(study: Study, reading: str) -> Finding | None:
    found = _resnet(study, reading, "resnet18_noskip_nobn", "complexity")
    if not (found and (per_lam := found.cell.complexity_over_m(OURS))):
        return None
    return Finding(
        f"C/λ = {per_lam}", per_lam.mean < math.log(found.cell.first["classes"]), [found.cell]
    )


def bound_is_close_to_gap(study: Study, reading: str) -> Finding | None:
    test, train, bound = (
        _resnet(study, reading, "resnet18", q) for q in quantities.TABLE_C1_QUANTITIES
    )
    if not (test and train and bound):
        return None
    gap = test.spread.mean - train.spread.mean
    holds = gap > 0 and comparable(bound.spread.log10_mean, math.log10(gap))
    text = f"C = {_short(bound.spread.log10_mean)}, gap {gap:.3g}"
    return Finding(text, holds, [test.cell, bound.cell])


def maximum_under_twice_mean(study: Study, reading: str, dataset: str) -> Finding | None:
    cells = study.cells("table_c2", reading=reading, dataset=dataset)
    if len(cells) < len(printed("table_c2", dataset)):
        return None
    ratios = [_log10_mean(c, "max_grad_norm") - _log10_mean(c, "mean_grad_norm") for c in cells]
    return Finding("ratios " + ", ".join(map(_short, ratios)), max(ratios) <= math.log10(2), cells)
