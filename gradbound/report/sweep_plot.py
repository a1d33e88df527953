"""Any column of results.csv against another, with a line for each value of a third."""

import json
import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradbound.checks import one_of
from gradbound.errors import SettingError
from gradbound.report.plotting import Line, Panel, Point, draw, rendered, styled
from gradbound.report.results import COLUMNS, result_rows
from gradbound.report.spread import Spread
from gradbound.report.study import Study, profile_tag
from gradbound.report.text import csv_text
from gradbound.store.files import write_atomically

Row = dict[str, Any]
# Columns that vary with the bound and λ; the others have one value for a run.
PER_BOUND = set(COLUMNS[COLUMNS.index("lam") : COLUMNS.index("mean_loss")]) | {"largest_share"}
PER_LAMBDA = {"phi_over_t", "phi_over_t_plus_r"}
# The settings that each column reflects, where they have another name in the config.
REFLECTS = {
    "dataset": ("dataset.",),
    "m": ("dataset.",),
    "model": ("model.",),
    "parameters": ("model.",),
    "depth": ("model.arguments.depth",),
    "prior_variance": ("prior.variance",),
    "draws": ("prior.draws",),
    "posterior": ("posterior.",),
}
MOST_LINES = 14


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, f"{prefix}{key}.")
    else:
        yield prefix[:-1], value if isinstance(value, str) else json.dumps(value)


def _matches(value: Any, wanted: str) -> bool:
    try:
        return math.isclose(float(value), float(wanted), rel_tol=1e-5)
    except (TypeError, ValueError):
        return str(value) == wanted


def _other_settings(config: Row, row: Row, columns: list[str]) -> dict[str, str]:
    """All but the seed and the plotted columns: rows that differ in it get their own lines."""
    settings = dict(
        _flattened({k: v for k, v in config.items() if k not in ("seed", "lam", "bounds")})
    )
    settings |= {key: row.get(key, "") for key in ("experiment", "profile", "reading")}
    if PER_BOUND.intersection(columns):
        settings["bound"] = f"{row.get('bound')}"
    if (PER_BOUND | PER_LAMBDA).intersection(columns) and row.get("bound") != "posterior_gradient":
        settings["lam"] = f"{row.get('lam', math.nan):.6g}"
    plotted = tuple(prefix for column in columns for prefix in REFLECTS.get(column, ()))
    return {k: v for k, v in settings.items() if k not in columns and not k.startswith(plotted)}


def _point(x: Any, rows: list[Row], y: str, log_y: bool) -> Point:
    if log_y:
        logs = (row[f"log10_{y}"] if f"log10_{y}" in row else math.log10(row[y]) for row in rows)
        return Point.logarithmic(x, Spread(tuple(logs)))
    values = [row[y] for row in rows]
    mean, std = statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
    numbers = {"mean": mean, "std": std, "seeds": len(values)}
    return Point(x, mean, mean - (std or 0), mean + (std or 0), numbers)


def _spans_decades(values: list[Any]) -> bool:
    numeric = all(isinstance(value, int | float) for value in values)
    return numeric and min(values) > 0 and max(values) > 30 * min(values)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _sortable(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def plot_sweep(output_dir: Path, x: str, y: str, by: str | None, keep: dict[str, str]) -> Path:
    columns = [one_of(*COLUMNS).check(k, v) for k, v in (("x", x), ("y", y), ("by", by)) if v]
    study, cells = Study(output_dir), []
    # line → x → setting → run → row
    lines: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for cell in study.all_cells:
        for run in cell.runs:
            for row in result_rows(run):
                wanted = all(_matches(row.get(key, ""), value) for key, value in keep.items())
                if wanted and row.get(x) is not None and row.get(y) is not None:
                    others = tuple(sorted(_other_settings(run["config"], row, columns).items()))
                    lines[row.get(by or ""), others][row[x]][run["setting_id"]][run["run_id"]] = row
                    cells.append(cell)
    if not lines:
        raise SettingError(
            f"No stored row has both {x} and {y}" + (f" and matches {keep}." if keep else ".")
        )
    rows = [
        r
        for line in lines.values()
        for at in line.values()
        for runs in at.values()
        for r in runs.values()
    ]
    if any(isinstance(row[y], str) for row in rows):
        raise SettingError(f"y={y} is not allowed: it holds texts, not numbers.")
    shared = set.intersection(*(set(others) for _, others in lines))
    differing = sorted({key for _, others in lines for key, _ in set(others) - shared})
    if len(lines) > MOST_LINES:
        raise SettingError(
            f"That would be {len(lines)} lines, "
            f"as the rows also differ in {', '.join(differing) or by}. "
            "Keep some of them with column=value, such as bound=theorem_3_6."
        )
    log_y = _spans_decades([row[y] for row in rows]) or any(row[y] == math.inf for row in rows)
    drawn: list[Line] = []
    for value, others in sorted(lines, key=lambda line: (_sortable(line[0]), line[1])):
        parts = [f"{by}={_shown(value)}"] * bool(by) + [
            f"{k}={v}" for k, v in others if k in differing
        ]
        points = [
            _point(at, list(runs.values()), y, log_y)
            for at in sorted(lines[value, others], key=_sortable)
            for runs in lines[value, others][at].values()
        ]
        drawn.append(Line(", ".join(parts), points, len(drawn)))
    kinds = sorted({row["kind"] for row in rows if "kind" in row}) if y in PER_BOUND else []
    title = textwrap.fill(", ".join(f"{key}={value}" for key, value in keep.items()), 42)
    log_x = _spans_decades([row[x] for row in rows])
    panel = Panel(title, x, y, drawn, profile_tag(cells), ", ".join(kinds), log_x, log_y)
    path = output_dir / "report" / (f"{y}_vs_{x}" + (f"_by_{by}" if by else "") + ".pdf")
    with styled():
        figure = draw([panel], [""], 1)
        write_atomically(path, rendered(figure, "pdf"))
        write_atomically(path.with_suffix(".png"), rendered(figure, "png", 200))
    write_atomically(path.with_suffix(".csv"), csv_text(panel.numbers()))
    return path
