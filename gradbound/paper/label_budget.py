"""The figure and the table of each route's certificate against the number of labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradbound.bounds.kinds import CERTIFICATE
from gradbound.report.captions import caveats, profile_tag
from gradbound.report.plotting import Figure, Line, Panel, Point
from gradbound.report.runs import SeedGroup
from gradbound.report.selection import group_labels
from gradbound.report.spread import Spread
from gradbound.report.table import Table, Value

ROUTES = {
    "tightest": "tightest",
    "hold_out": "holding out",
    "pac_bayes": "PAC-Bayes, no data in the prior",
    "learnt_prior": "PAC-Bayes, learnt prior",
    "as_given": "the given net, untrained",
}
PAC_BAYES = ("pac_bayes", "learnt_prior")
MEANING = (
    "Each seed draws its own labelled examples from the training split. Each route gives a "
    "certificate on one network's 0-1 risk, with all of δ, and tightest divides δ among the "
    "routes. A mean of certificates is no certificate."
)


def _by_budget(group: SeedGroup, column: str = "value") -> dict[int, dict[str, Spread]]:
    values: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in group.runs:
        for row in (row for row in run["rows"] if "labels" in row):
            values[row["labels"]][row["route"]].append(row[column])  # type: ignore[literal-required]
    return {n: {route: Spread.of(v) for route, v in values[n].items()} for n in sorted(values)}


def _panel(group: SeedGroup, title: str) -> Panel:
    budgets, lines = _by_budget(group), []
    for colour, (route, label) in enumerate(ROUTES.items()):
        points = [Point.logarithmic(n, at[route]) for n, at in budgets.items() if route in at]
        if points:
            lines.append(Line(label, points, colour, dashed=route == "tightest", key=route))
    unit = "labels" if group["dataset.group"] is None else "labelled groups"
    # The line of tightest lies on another, so it is drawn last.
    return Panel(
        title, unit, "mean of bounds", [*lines[1:], lines[0]], profile_tag([group]), CERTIFICATE
    )


def _rows(group: SeedGroup, title: str) -> Iterator[list[Value]]:
    errors = _by_budget(group, "held_out")
    for labels, at in _by_budget(group).items():
        best = min(spread.mean for route, spread in at.items() if route != "tightest")
        wins = sum(
            min(found, key=lambda row: row["value"])["route"] in PAC_BAYES
            for run in group.runs
            if (found := [row for row in run["rows"] if row.get("labels") == labels])
        )
        yield [
            *(title, str(labels), *map(at.get, ROUTES), f"{at['tightest'].mean / best:.3f}"),
            *(f"{wins} of {len(group.runs)}", errors[labels]["tightest"]),
        ]


def label_budget(groups: Sequence[SeedGroup]) -> Iterator[Figure | Table]:
    """Give each setting a panel, and a row for each number of labels."""
    if not groups:
        return
    problems = [(g["dataset"], g.label) for g in groups]
    repeated = len(set(problems)) < len(groups)
    titles = [
        f"{model} on {dataset}" + (f", {label}" if repeated and label else "")
        for (dataset, model), label in zip(problems, group_labels(groups), strict=True)
    ]
    title, caption = "The bound against the number of labels", f"{MEANING} {caveats(groups)}"
    panels = list(map(_panel, groups, titles))
    yield Figure("figure_label_budget", title, f"{title}. {caption}", 2, panels)
    header = ["problem", "labels", *ROUTES, "tightest / best route", "seeds won by PAC-Bayes"]
    rows = [row for group, name in zip(groups, titles, strict=True) for row in _rows(group, name)]
    yield Table("label_budget", title, caption, [*header, "held-out error of tightest"], rows)
