"""Which lines each figure shows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradbound.bounds.kinds import ESTIMATE
from gradbound.report.plotting import Line, Panel, Plate, Point
from gradbound.report.quantities import OURS
from gradbound.report.spread import Spread
from gradbound.report.study import Cell, Study, caveats, cells_at, distinct, profile_tag

NAMES = {
    "mnist": "MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "mlp": "MLP",
    "cnn": "CNN",
}
VARIANCE, LAMBDA, COMPLEXITY = r"prior variance $\sigma_p^2$", r"$\lambda$", r"$C(\lambda, p)$"
CHAIN = {
    "direct": "Φ",
    "lemma_3_3": "T",
    "lemma_3_3_with_labels": "T + R",
    "jensen": "J",
    OURS: "U (Theorem 3.6)",
}
CHAIN_VARIANCE, CHAIN_DEPTH = 1e-4, 3


def _name(dataset: str) -> str:
    return NAMES.get(dataset, dataset)


def _model(cell: Cell) -> str:
    name = cell.at["model"]
    return cell.label.replace(name, NAMES.get(name, name), 1)


def _points(pairs: Sequence[tuple[Any, Spread | None]]) -> list[Point]:
    return [Point.logarithmic(x, spread) for x, spread in pairs if spread and x is not None]


def _panels(
    cells: Sequence[Cell], title: str, x: str, y: str, lines: list[Line], **style: Any
) -> list[Panel]:
    """The panel, or nothing if it has no points."""
    lines = [line for line in lines if line.points]
    return [Panel(title, x, y, lines, profile_tag(cells), **style)] if lines else []


def _by_model(cells: Sequence[Cell], points: Callable[[list[Cell]], list[Point]]) -> list[Line]:
    lines = []
    for number, at in enumerate(distinct(cells, "model", "depth", "reading")):
        members = cells_at(cells, **at)
        lines.append(Line(_model(members[0]), points(members), number))
    return lines


def figure_1(study: Study) -> Iterator[Plate]:
    cells, panels = study.cells("figure_1"), []

    def curve(statistic: str) -> Callable[[list[Cell]], list[Point]]:
        return lambda line: _points(
            [(c.at["prior_variance"], c.statistic(statistic)) for c in line]
        )

    for statistic, title, axis in (
        ("mean_loss", "average loss", r"$\mathrm{E}\,\ell$ (nats)"),
        ("mean_grad_sq", "squared gradient norm", r"$\mathrm{E}\,\Vert\nabla_x\ell\Vert^2$"),
    ):
        for at in distinct(cells, "dataset"):
            shown = cells_at(cells, **at)
            lines = _by_model(shown, curve(statistic))
            panels += _panels(
                shown, f"{_name(at['dataset'])}: {title}", VARIANCE, axis, lines, std_axis=True
            )
    if panels:
        caption = (
            "Average loss and average squared input-gradient norm over draws from the prior "
            "N(0, σ_p² I). The matched reading takes the paper's axis to be the top one. "
        )
        yield Plate("figure_1", "Figure 1", caption + caveats(cells), 2, panels)


def _against_lambda(cell: Cell, column: str, per_lam: bool = False) -> list[Point]:
    pairs = [(lam, cell.part(OURS, column, lam)) for lam in cell.lambdas(OURS)]
    return _points([(lam, s.scaled(1 / lam) if s and per_lam else s) for lam, s in pairs])


def _lambda_panels(cells: list[Cell], prior: str, per_lam: bool) -> list[Panel]:
    panels = []
    for at in distinct(cells, "dataset"):
        shown = cells_at(cells, **at)
        lines = _by_model(shown, lambda line: _against_lambda(line[0], "log10_complexity", per_lam))
        axis = r"$C(\lambda, p)/\lambda$" if per_lam else COMPLEXITY
        panels += _panels(
            shown, f"{_name(at['dataset'])}, {prior}", LAMBDA, axis, lines, kind=ESTIMATE
        )
    return panels


def _depth_panels(cells: list[Cell], prior: str) -> list[Panel]:
    lines = []
    for number, at in enumerate(distinct(cells, "dataset")):
        shown = cells_at(cells, **at)
        m = shown[0].first["m"]
        for lam, label in ((m, "m"), (math.sqrt(m), "√m")):
            pairs = [(cell.at["depth"], cell.part(OURS, "log10_complexity", lam)) for cell in shown]
            lines.append(
                Line(f"{_name(at['dataset'])}, λ = {label}", _points(pairs), number + 1, lam != m)
            )
    return _panels(
        cells, f"By depth, {prior}", "depth", COMPLEXITY, lines, kind=ESTIMATE, log_x=False
    )


def _gap_panels(cells: list[Cell]) -> list[Panel]:
    lines = [
        Line(
            f"{_name(cell.at['dataset'])}, {_model(cell)}",
            _against_lambda(cell, "log10_gap"),
            number + 1,
        )
        for number, cell in enumerate(cells)
    ]
    axis = r"$(C + \mathrm{KL} + \ln\frac{1}{\delta})/\lambda$"
    return _panels(cells, "The whole gap of the trained nets", LAMBDA, axis, lines, kind=ESTIMATE)


def figure_2(study: Study) -> Iterator[Plate]:
    cells, panels = study.cells("figure_2"), []
    untrained = cells_at(cells, posterior="none")
    priors = distinct(untrained, "reading", "prior_variance")
    priors.sort(key=lambda at: (study.readings.index(at["reading"]), -(at["prior_variance"] or 0)))
    for at in priors:
        shown, variance = cells_at(untrained, **at), at["prior_variance"]
        prior = f"variance {variance:g}" if variance else f"default init ({at['reading']})"
        panels += _lambda_panels(shown, prior, per_lam=False) + _depth_panels(shown, prior)
        if at is priors[0]:
            panels += _lambda_panels(shown, prior, per_lam=True)
            panels += _gap_panels(cells_at(cells, posterior="isotropic"))
    if panels:
        caption = (
            "Theorem 3.6's estimate of the complexity term against λ and depth; depth 1 is the "
            "linear model. C and C/λ only grow with λ. The whole gap, which includes the KL of the "
            "posterior around the SGD solution, can have a minimum. "
        )
        yield Plate("figure_2", "Figure 2", caption + caveats(cells), 3, panels)


def _chain_panels(cells: list[Cell], title: str, key: str) -> list[Panel]:
    lines = [
        Line(
            label,
            _points([(c.at[key], c.complexity_over_m(bound)) for c in cells]),
            number,
            number == 2,
        )
        for number, (bound, label) in enumerate(CHAIN.items())
    ]
    axis, log_x = ("depth", False) if key == "depth" else (VARIANCE, True)
    return _panels(cells, title, axis, r"$C(m, p)/m$", lines, kind=ESTIMATE, log_x=log_x)


def figure_chain(study: Study) -> Iterator[Plate]:
    cells, panels = study.cells("figure_1"), []
    for key, fixed, words in (
        ("depth", {"prior_variance": CHAIN_VARIANCE}, f"variance {CHAIN_VARIANCE:g}"),
        ("prior_variance", {"depth": CHAIN_DEPTH}, f"depth {CHAIN_DEPTH}"),
    ):
        for at in distinct(cells, "dataset"):
            panels += _chain_panels(
                cells_at(cells, **at, **fixed), f"{_name(at['dataset'])}, {words}", key
            )
    if panels:
        caption = (
            "The complexity term at λ = m from each link of the chain, as a log-mean-exp over "
            "draws. Φ is the quantity that the others should bound. T, J and U leave out the label "
            "term R, and fall below Φ where R dominates. "
            "An axis that passes 10^40 is compressed above 10^10. "
        )
        yield Plate("figure_chain", "The chain of terms", caption + caveats(cells), 2, panels)


def figure_draws(study: Study) -> Iterator[Plate]:
    cells, panels = study.cells("draws"), []
    for cell in cells:
        curves = [dict(run.get("by_draws", {}).get("log10_complexity", [])) for run in cell.runs]
        pairs = [(n, Spread(tuple(c[n] for c in curves if n in c))) for n in curves[0]]
        title = f"{_name(cell.at['dataset'])}, {_model(cell)}, variance {cell.at['prior_variance']}"
        lines = [Line("", _points(pairs), 1)]
        panels += _panels([cell], title, "prior draws $N$", COMPLEXITY, lines, kind=ESTIMATE)
    if panels:
        caption = (
            "Theorem 3.6's estimate at λ = m from the first N draws. The expectation that it "
            "estimates is infinite. Once C is well above ln N it follows the largest draw; at a "
            "small variance the draws that would show this are too rare to meet. "
        )
        yield Plate(
            "figure_draws",
            "Theorem 3.6 against the number of draws",
            caption + caveats(cells),
            3,
            panels,
        )
