"""The paper's Figures 1 and 2, and their companions: which lines each shows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradbound.bounds.kinds import ESTIMATE
from gradbound.paper.quantities import NAMES, NARROW, OURS
from gradbound.report.captions import caveats, profile_tag
from gradbound.report.curves import figure_curves
from gradbound.report.plotting import Figure, Line, Panel, Point
from gradbound.report.runs import SeedGroup, Settings, StoredRuns, distinct, matching
from gradbound.report.spread import Spread

VARIANCE, LAMBDA, COMPLEXITY = r"prior variance $\sigma_p^2$", r"$\lambda$", r"$C(\lambda, p)$"
CHAIN = {
    "direct": "Φ",
    "lemma_3_3": "T",
    "lemma_3_3_with_labels": "T + R",
    "jensen": "J",
    OURS: "U (Theorem 3.6)",
}
CHAIN_VARIANCE, CHAIN_DEPTH, TABLE_1_VARIANCE = 1e-4, 3, 1e-2


def _name(dataset: str) -> str:
    return NAMES.get(dataset, dataset)


def _by_dataset(groups: Sequence[SeedGroup]) -> list[tuple[str, list[SeedGroup]]]:
    return [(_name(at["dataset"]), matching(groups, at)) for at in distinct(groups, "dataset")]


def _model(group: SeedGroup) -> str:
    name = group["model"]
    return group.label.replace(name, NAMES.get(name, name), 1)


def _points(pairs: Sequence[tuple[Any, Spread | None]]) -> list[Point]:
    return [Point.logarithmic(x, spread) for x, spread in pairs if spread and x is not None]


def _panels(
    groups: Sequence[SeedGroup], title: str, x: str, y: str, lines: list[Line], **style: Any
) -> list[Panel]:
    """Return the panel, or nothing if it has no points."""
    lines = [line for line in lines if line.points]
    return [Panel(title, x, y, lines, profile_tag(groups), **style)] if lines else []


def _by_model(
    groups: Sequence[SeedGroup], points: Callable[[list[SeedGroup]], list[Point]]
) -> list[Line]:
    lines = []
    for number, at in enumerate(distinct(groups, "model", "model.depth", "reading")):
        members = matching(groups, at)
        lines.append(Line(_model(members[0]), points(members), number))
    return lines


def figure_1(runs: StoredRuns) -> Iterator[Figure]:
    groups, panels = runs.shown("figure_1"), []

    def curve(statistic: str) -> Callable[[list[SeedGroup]], list[Point]]:
        return lambda line: _points([(g["prior.variance"], g.statistic(statistic)) for g in line])

    for statistic, words, axis in (
        ("mean_loss", "average loss", r"$\mathrm{E}\,\ell$ (nats)"),
        ("mean_grad_sq", "squared gradient norm", r"$\mathrm{E}\,\Vert\nabla_x\ell\Vert^2$"),
    ):
        for dataset, shown in _by_dataset(groups):
            lines = _by_model(shown, curve(statistic))
            panels += _panels(shown, f"{dataset}: {words}", VARIANCE, axis, lines, std_axis=True)
    if panels:
        caption = (
            "Average loss and average squared norm of the input gradient, over draws from the "
            "prior N(0, σ_p² I). The matched reading takes the paper's axis to be the top one. "
        )
        yield Figure("figure_1", "Figure 1", caption + caveats(groups), 2, panels)


def _against_lambda(group: SeedGroup, column: str, per_lam: bool = False) -> list[Point]:
    pairs = [(lam, group.part(OURS, column, lam)) for lam in group.lambdas(OURS)]
    return _points([(lam, s.scaled(1 / lam) if s and per_lam else s) for lam, s in pairs])


def _lambda_panels(groups: list[SeedGroup], prior: str, per_lam: bool) -> list[Panel]:
    panels = []
    for dataset, shown in _by_dataset(groups):
        lines = _by_model(shown, lambda line: _against_lambda(line[0], "log10_complexity", per_lam))
        axis = r"$C(\lambda, p)/\lambda$" if per_lam else COMPLEXITY
        panels += _panels(shown, f"{dataset}, {prior}", LAMBDA, axis, lines, kind=ESTIMATE)
    return panels


def _depth_panels(groups: list[SeedGroup], prior: str) -> list[Panel]:
    lines = []
    for number, (dataset, shown) in enumerate(_by_dataset(groups), 1):
        m = shown[0].m
        for lam, label in ((m, "m"), (math.sqrt(m), "√m")):
            pairs = [(g["model.depth"], g.part(OURS, "log10_complexity", lam)) for g in shown]
            lines.append(Line(f"{dataset}, λ = {label}", _points(pairs), number, lam != m))
    title = f"By depth, {prior}"
    return _panels(groups, title, "depth", COMPLEXITY, lines, kind=ESTIMATE, log_x=False)


def _gap_panels(groups: list[SeedGroup]) -> list[Panel]:
    lines = []
    for number, group in enumerate(groups, 1):
        label = f"{_name(group['dataset'])}, {_model(group)}"
        lines.append(Line(label, _against_lambda(group, "log10_gap"), number))
    axis = r"$(C + \mathrm{KL} + \ln\frac{1}{\delta})/\lambda$"
    return _panels(groups, "Whole gap, trained nets", LAMBDA, axis, lines, kind=ESTIMATE)


def _prior_name(at: Settings) -> str:
    variance = at["prior.variance"]
    return f"variance {variance:g}" if variance else f"{at['reading']} prior"


def figure_2(runs: StoredRuns) -> Iterator[Figure]:
    """Draw the paper's three panels at Table 1's prior, then the gap, then the other priors."""
    groups = runs.shown("figure_2")
    untrained, trained = (matching(groups, {"posterior": p}) for p in ("none", "isotropic"))
    priors = distinct(untrained, "reading", "prior.variance")
    priors.sort(
        key=lambda at: (
            runs.readings.index(at["reading"]),
            at["prior.variance"] != TABLE_1_VARIANCE,
            -(at["prior.variance"] or 0),
        )
    )
    if not priors:
        return

    def three_panels(at: Settings) -> list[Panel]:
        shown, prior = matching(untrained, at), _prior_name(at)
        return _lambda_panels(shown, prior, per_lam=False) + _depth_panels(shown, prior)

    first = matching(untrained, priors[0])
    others = [group for at in priors[1:] for group in matching(untrained, at)]
    elsewhere = (
        " The paper does not give the prior; figure_2_priors shows others." if others else ""
    )
    figures = (
        (
            "figure_2",
            "Figure 2",
            three_panels(priors[0]),
            first,
            "Theorem 3.6's estimate of the complexity term C against λ and against depth. Depth 1 "
            f"is the linear model, and m is the number of training examples.{elsewhere}",
        ),
        (
            "figure_2_gap",
            "Figure 2, divided by λ",
            _lambda_panels(first, _prior_name(priors[0]), per_lam=True) + _gap_panels(trained),
            first + trained,
            "C/λ only grows with λ. The whole gap adds the KL of the posterior around the SGD "
            "solution, and can have a minimum.",
        ),
        (
            "figure_2_priors",
            "Figure 2 under other priors",
            [panel for at in priors[1:] for panel in three_panels(at)],
            others,
            "The panels of Figure 2, with a row for each other prior. The matched reading draws "
            "the weights by PyTorch's default initialisation.",
        ),
    )
    letters = 0
    for name, title, panels, shown, caption in figures:
        if panels:
            yield Figure(name, title, f"{caption} {caveats(shown)}", 3, panels, "figure_2", letters)
            letters += len(panels)


def _chain_panels(groups: list[SeedGroup], title: str, key: str) -> list[Panel]:
    lines = []
    for number, (bound, label) in enumerate(CHAIN.items()):
        points = _points([(group[key], group.complexity_over_m(bound)) for group in groups])
        lines.append(Line(label, points, number, number == 2))
    axis, log_x = ("depth", False) if key == "model.depth" else (VARIANCE, True)
    return _panels(groups, title, axis, r"$C(m, p)/m$", lines, kind=ESTIMATE, log_x=log_x)


def figure_chain(runs: StoredRuns) -> Iterator[Figure]:
    groups, panels = runs.shown("figure_1"), []
    for key, fixed, words in (
        ("model.depth", {"prior.variance": CHAIN_VARIANCE}, f"variance {CHAIN_VARIANCE:g}"),
        ("prior.variance", {"model.depth": CHAIN_DEPTH}, f"depth {CHAIN_DEPTH}"),
    ):
        for dataset, shown in _by_dataset(groups):
            panels += _chain_panels(matching(shown, fixed), f"{dataset}, {words}", key)
    if panels:
        caption = (
            "The complexity term at λ = m from each link of the chain, as a log-mean-exp over "
            "draws. Φ is the quantity that the others should bound. T, J and U leave out the label "
            "term R, and fall below Φ where R dominates. "
            "An axis that passes 1e40 is compressed above 1e10. "
        )
        yield Figure("figure_chain", "The chain of terms", caption + caveats(groups), 2, panels)


def figure_draws(runs: StoredRuns) -> Iterator[Figure]:
    groups, panels = runs.shown("draws"), []
    for group in groups:
        curves = [
            dict(r["by_draws"]["log10_complexity"]) if "by_draws" in r else {} for r in group.runs
        ]
        pairs = [(n, Spread(tuple(c[n] for c in curves if n in c))) for n in curves[0]]
        title = f"{_name(group['dataset'])}, {_model(group)}, variance {group['prior.variance']}"
        lines = [Line("", _points(pairs), 1)]
        panels += _panels([group], title, "prior draws $N$", COMPLEXITY, lines, kind=ESTIMATE)
    if panels:
        caption = (
            "Theorem 3.6's estimate at λ = m from the first N draws. The expectation that it "
            "estimates is infinite. Once C is well above ln N it follows the largest draw; at a "
            "small variance the draws that would show this are too rare to meet. "
        )
        title = "Theorem 3.6 against the number of draws"
        yield Figure("figure_draws", title, caption + caveats(groups), 3, panels)


def figure_curves_narrow(runs: StoredRuns) -> Iterator[Figure]:
    title = "The terms along training at a quarter of the width"
    return figure_curves(runs.shown(NARROW), "figure_curves_narrow", title, ["quarter width"])
