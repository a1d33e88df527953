"""The figure of the bound's terms along training, for the runs that set `train.track`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from gradbound.bounds.kinds import ESTIMATE
from gradbound.bounds.logspace import LOG_10, log
from gradbound.report.captions import caveats, profile_tag
from gradbound.report.plotting import COLOURS, Figure, Line, Panel, Point
from gradbound.report.runs import SeedGroup
from gradbound.report.selection import group_labels
from gradbound.report.spread import Spread
from gradbound.store.records import CurvePoint

Log10Of = Callable[[CurvePoint], float | None]


def _log10(value: float) -> float:
    return log(value) / LOG_10


def _on_average(point: CurvePoint) -> float | None:
    log10_u = point["log10_on_average"]
    return None if log10_u is None else log10_u - _log10(point["lam"])


# Title, axis, kind, and the logarithm of the value.
QUANTITIES: tuple[tuple[str, str, str, Log10Of], ...] = (
    ("Train loss", "loss", "", lambda p: _log10(p["train_loss"])),
    ("Test loss", "loss", "", lambda p: _log10(p["test_loss"])),
    (
        "Squared gradient norm",
        r"$\mathrm{E}\,\Vert\nabla_x\ell\Vert^2$",
        "",
        lambda p: _log10(p["mean_grad_sq"]),
    ),
    (
        "The term to be bounded",
        r"$\Phi/\lambda$",
        ESTIMATE,
        lambda p: _log10(p["log_mgf"] / p["lam"]),
    ),
    (
        "Gradient and label terms",
        r"$(T + R)/\lambda$",
        ESTIMATE,
        lambda p: _log10((p["gradient"] + p["label"]) / p["lam"]),
    ),
    ("Theorem 3.6's term", r"$U/\lambda$", ESTIMATE, _on_average),
)


def by_epoch(group: SeedGroup) -> tuple[float, dict[int, list[CurvePoint]]]:
    """Return the λ that is shown, which is m or else the largest, and each epoch's points."""
    points = [point for run in group.runs for point in run.get("curves", [])]
    lam = max((p["lam"] for p in points), key=lambda lam: (lam == group.m, lam), default=0)
    epochs = defaultdict(list)
    for point in sorted(points, key=lambda point: point["epoch"]):
        if point["lam"] == lam:
            epochs[point["epoch"]].append(point)
    return lam, epochs


def _line(group: SeedGroup, label: str, colour: int, log10_of: Log10Of) -> Line:
    lam, epochs = by_epoch(group)
    logs = {
        epoch: tuple(value for value in map(log10_of, points) if value is not None)
        for epoch, points in epochs.items()
    }
    label = ", ".join(filter(None, (label, "" if lam == group.m else f"lam={lam:.6g}")))
    points = [Point.logarithmic(epoch, Spread(found)) for epoch, found in logs.items() if found]
    return Line(label, points, colour)


def _panels(groups: Sequence[SeedGroup], labels: Sequence[str], tag: str) -> Iterator[Panel]:
    for title, axis, kind, log10_of in QUANTITIES:
        lines = [
            line
            for colour, (group, label) in enumerate(zip(groups, labels, strict=True))
            if (line := _line(group, label, colour, log10_of)).points
        ]
        if lines:
            yield Panel(title, "epoch", axis, lines, tag, kind, log_x=False)


def figure_curves(
    groups: Sequence[SeedGroup],
    stem: str = "figure_curves",
    title: str = "The terms along training",
    marks: Sequence[str] = (),
) -> Iterator[Figure]:
    """Draw a line for each tracked setting, and further figures when the colours run out.

    `marks` follow the profile in each panel's corner.
    """
    groups = [group for group in groups if any(run.get("curves") for run in group.runs)]
    labels = group_labels(groups)
    for number, start in enumerate(range(0, len(groups), len(COLOURS))):
        shown = slice(start, start + len(COLOURS))
        problems = dict.fromkeys(f"{g.label} on {g['dataset']}" for g in groups[shown])
        caption = (
            f"{title} ({'; '.join(problems)}). They are measured at each epoch's weights, on "
            "held-out examples, at λ = m unless the legend says otherwise. Φ is the logarithm of "
            "the loss's moment-generating function, which the complexity term averages. T is its "
            "bound by the gradient norm, R the part that comes from unbalanced labels, and U "
            f"Theorem 3.6's bound on T. {caveats(groups[shown])}"
        )
        name = f"{stem}_{number + 1}" if number else stem
        tag = ", ".join([profile_tag(groups[shown]), *marks])
        panels = list(_panels(groups[shown], labels[shown], tag))
        yield Figure(name, title, caption, 2, panels)
