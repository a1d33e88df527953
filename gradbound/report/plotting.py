"""Drawing panels of lines. Values are plotted from their logarithms, so none is too large."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradbound.report.spread import Spread, short_number
from gradbound.report.text import plot_label

WIDTH, AXES_HEIGHT, LEGEND_ROW = 3.3, 1.85, 0.125  # inches
LEGEND_LETTERS = 46
# Okabe and Ito's colours, with a marker each for print in grey.
COLOURS = ("#000000", "#0072B2", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#56B4E9")
MARKERS = "os^Dv<>"
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 6.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
}
LEGEND_STYLE: Any = {
    "frameon": False,
    "borderpad": 0,
    "borderaxespad": 0,
    "labelspacing": 0.3,
    "columnspacing": 1.0,
    "handletextpad": 0.4,
}
# Beyond so many decades, the exponent itself goes on a logarithmic scale.
LINEAR_EXPONENTS_UP_TO = 40


@dataclass(frozen=True)
class Point:
    """On a logarithmic panel, `centre`, `low` and `high` are base-10 logarithms."""

    x: Any
    centre: float
    low: float
    high: float
    numbers: dict[str, Any]

    @classmethod
    def logarithmic(cls, x: Any, spread: Spread) -> "Point":
        return cls(x, spread.log10_mean, *spread.log10_band(), spread.numbers())


@dataclass(frozen=True)
class Line:
    label: str
    points: list[Point]
    colour: int
    dashed: bool = False


@dataclass(frozen=True)
class Panel:
    """`title` and the lines' labels are plain text; axis labels may hold mathtext."""

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    tag: str
    kind: str = ""
    log_x: bool = True
    log_y: bool = True
    std_axis: bool = False

    @property
    def legend_grid(self) -> tuple[int, int]:
        """Rows and columns. The legend stands under the axes, where it hides no line."""
        longest = max(len(line.label) for line in self.lines)
        columns = max(1, min(3, LEGEND_LETTERS // max(longest, 1)))
        return math.ceil(len(self.lines) / columns) if longest else 0, columns

    def numbers(self) -> list[dict[str, Any]]:
        about = {"kind": self.kind, "profile": self.tag}
        return [
            {"panel": self.title, "line": line.label, "x": point.x, **point.numbers, **about}
            for line in self.lines
            for point in line.points
        ]


@dataclass(frozen=True)
class Plate:
    """A figure: lettered panels in a grid."""

    name: str
    title: str
    caption: str
    columns: int
    panels: list[Panel] = field(default_factory=list)


def _power(exponent: float, _: Any = None) -> str:
    if abs(exponent) >= 1e5:
        return f"$10^{{10^{{{math.log10(abs(exponent)):.3g}}}}}$"
    return f"$10^{{{exponent:g}}}$"


def _squeeze(exponent: Any) -> np.ndarray:
    """Exponents as they are up to 10, and by their own logarithm above."""
    return np.where(exponent <= 10, exponent, 10 * np.log10(np.maximum(exponent, 10)))


def _unsqueeze(position: Any) -> np.ndarray:
    return np.where(position <= 10, position, 10 ** (np.minimum(position, 3000) / 10))


def _logarithmic_y(axes: Axes) -> None:
    low, high = axes.get_ylim()
    if high - low > LINEAR_EXPONENTS_UP_TO and high > LINEAR_EXPONENTS_UP_TO:
        low, high = axes.dataLim.y0 - 1, 1.5 * axes.dataLim.y1
        axes.set_yscale("function", functions=(_squeeze, _unsqueeze))
        top = math.log10(high)
        powers = [10.0**power for power in range(1, int(top) + 1, int(top) // 5 + 1)]
        axes.set_yticks([*range(0, int(low), -10), *powers, *([30] if top < 2 else [])])
        axes.set_ylim(low, high)
    elif high - low >= 3 or abs(high) > 300 or (high - low >= 2 and abs(high) > 4):
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    else:
        subs = (1, 3) if high - low > 2 else (1, 2, 5)
        locator = ticker.LogLocator(subs=subs) if high - low > 0.9 else ticker.MaxNLocator(5)
        ticks = [t for t in locator.tick_values(10**low, 10**high) if 10**low <= t <= 10**high]
        axes.set_yticks(np.log10(ticks), [short_number(tick, 4) for tick in ticks])
        return
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(_power))


def _draw(axes: Axes, panel: Panel, letter: str) -> None:
    handles = []
    for line in panel.lines:
        points = [point for point in line.points if math.isfinite(point.centre)]
        x = [plot_label(p.x) if isinstance(p.x, str) else p.x for p in points]
        colour = COLOURS[line.colour % len(COLOURS)]
        handles += axes.plot(
            x,
            [point.centre for point in points],
            color=colour,
            linestyle="--" if line.dashed or line.colour >= len(COLOURS) else "-",
            marker=MARKERS[line.colour % len(MARKERS)],
            markevery=max(1, len(points) // 8),
        )
        low, high = [point.low for point in points], [point.high for point in points]
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    xs = [point.x for line in panel.lines for point in line.points]
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    elif all(isinstance(x, int) for x in xs):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if panel.log_y:
        _logarithmic_y(axes)
    if panel.std_axis:
        top = axes.secondary_xaxis("top", functions=(lambda v: np.sqrt(np.abs(v)), np.square))
        top.xaxis.set_minor_locator(ticker.NullLocator())
        top.set_xlabel(r"prior std $\sigma_p$", labelpad=2)
    kind = f" ({panel.kind})" if panel.kind else ""
    axes.set_title(plot_label(f"({letter}) {panel.title}" if letter else panel.title), loc="left")
    axes.set_xlabel(panel.x_label, labelpad=1)
    axes.set_ylabel(panel.y_label + kind, labelpad=2)
    axes.grid(color="0.9", linewidth=0.5)
    rows, columns = panel.legend_grid
    if rows:
        axes.legend(
            handles,
            [plot_label(line.label) for line in panel.lines],
            loc="upper center",
            bbox_to_anchor=(0.42, -0.43 / AXES_HEIGHT),
            ncols=columns,
            **LEGEND_STYLE,
        )
    corner: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "right"}
    below = -72 * (0.53 + rows * LEGEND_ROW)
    axes.annotate(plot_label(panel.tag), (1, 0), (0, below), fontsize=5.5, color="0.35", **corner)


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def draw(
    panels: Sequence[Panel], letters: Sequence[str], columns: int, caption: str = ""
) -> Figure:
    """Fixed margins, in inches, keep every panel the same size alone and in its figure."""
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    above = 0.56 if any(panel.std_axis for panel in panels) else 0.26
    above += 0.14 * max(panel.title.count("\n") for panel in panels)
    below = 0.6 + LEGEND_ROW * max(panel.legend_grid[0] for panel in panels)
    height, text = above + AXES_HEIGHT + below, textwrap.wrap(caption, int(18 * WIDTH * columns))
    total_width, total_height = (
        WIDTH * columns,
        height * rows + 0.115 * len(text) + 0.1 * bool(text),
    )
    figure = Figure(figsize=(total_width, total_height))
    for index, (panel, letter) in enumerate(zip(panels, letters, strict=True)):
        row, column = divmod(index, columns)
        left, bottom = column * WIDTH + 0.62, total_height - (row + 1) * height + below
        box = np.array([left, bottom, WIDTH - 0.74, AXES_HEIGHT]) / (
            2 * [total_width, total_height]
        )
        _draw(figure.add_axes(tuple(box)), panel, letter)
    if text:
        figure.text(
            0.1 / total_width,
            0.06 / total_height,
            plot_label("\n".join(text)),
            fontsize=6.5,
            va="bottom",
        )
    return figure


def rendered(figure: Figure, extension: str, dpi: int = 150) -> bytes:
    """Without a date, so that the same results give the same file."""
    output = io.BytesIO()
    metadata = {"CreationDate": None} if extension == "pdf" else None
    figure.savefig(output, format=extension, dpi=dpi, metadata=metadata)
    return output.getvalue()
