"""The results as rows: results.csv, its means over seeds in summary.csv, and curves.csv."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradbound.bounds.kinds import CERTIFICATE, ESTIMATE, MODEL_BASED
from gradbound.bounds.logspace import LOG_10, exp, log
from gradbound.errors import StoreError
from gradbound.report.runs import SeedGroup, Settings, merged_runs, numbers, settings_of
from gradbound.report.spread import Spread
from gradbound.report.terminal import reductions
from gradbound.store.records import Record, Row

if TYPE_CHECKING:
    import pandas as pd

# Column names to values. Which settings are columns depends on the runs.
ResultRow = dict[str, Any]

COLUMNS = (
    *("run_id", "experiment", "profile", "reading", "dataset", "model", "depth", "parameters"),
    *("seed", "prior_variance", "m", "delta", "lam", "bound", "kind", "loss", "posterior"),
    *("empirical", "complexity", "log10_complexity", "kl", "confidence_term"),
    *("value", "log10_value", "log10_gap", "confidence", "held_out"),
    *("empirical_error", "empirical_upper", "posterior_std", "posterior_draws"),
    *("posterior_t", "posterior_r", "posterior_phi"),
    *("mean_loss", "max_loss", "mean_grad_sq", "mean_s", "mean_grad_norm", "max_grad_norm"),
    *("draws", "largest_share", "phi_over_t", "phi_over_t_plus_r", "full_over_diagonal"),
    *("label_mean", "label_std", "label_sampling_std"),
    *("train_loss", "test_loss", "train_accuracy", "test_accuracy"),
    *("status", "note", "reduced", "setting_id"),
)
# Columns that repeat a setting under a short name.
SHORT_NAMES = {"depth": "model.depth", "prior_variance": "prior.variance"}
SUMMARY_PLACE = (
    *("experiment", "reading", "dataset", "model"),
    *("depth", "prior_variance", "posterior"),
)


def _with_short_names(settings: Settings) -> ResultRow:
    return settings | {short: settings.get(name) for short, name in SHORT_NAMES.items()}


def _run_columns(run: Record) -> ResultRow:
    """The settings, but for `lam`: that column holds each row's own λ."""
    settings = {key: value for key, value in settings_of(run).items() if key != "lam"}
    return _with_short_names(settings) | {
        "run_id": run["run_id"],
        "setting_id": run["setting_id"],
        "parameters": run["parameters"],
        "m": run["m"],
        "status": run["status"],
        "reduced": reductions(run["labels"]["reduced"]),
    }


def _own_columns(row: Row) -> ResultRow:
    columns: ResultRow = dict(row)
    if "log10_complexity" in row:
        columns["complexity"] = exp(row["log10_complexity"] * LOG_10)
    if "value" in row and "log10_value" not in row:
        columns["log10_value"] = log(row["value"]) / LOG_10
    return columns


def result_rows(run: Record) -> Iterator[ResultRow]:
    """A row for each λ and bound, or one row for a run that has no bound."""
    shared = _run_columns(run) | run["statistics"] | run["scores"]
    for own in map(_own_columns, run["rows"]) if run["rows"] else [{}]:
        note = "; ".join(filter(None, (own.get("note"), run["note"])))
        yield {key: value for key, value in (shared | own | {"note": note}).items() if value != ""}


def columns_of(rows: Iterable[ResultRow], first: Sequence[str] = COLUMNS) -> list[str]:
    """The fixed columns, then every other key of the rows, in alphabetical order."""
    return [*first, *sorted({key for row in rows for key in row} - set(first))]


def load_results(output_dir: str | os.PathLike[str]) -> "pd.DataFrame":
    """The table of results.csv, read from the runs that are stored in `output_dir`.

    It has a row for each run, λ and bound. Every setting is a column under the name that you
    type, such as `model.depth` or `prior.variance`. docs/reports.md explains the other columns.

    Args:
        output_dir: The folder that a sweep wrote to, such as "outputs/demo".

    Examples:
        >>> import gradbound
        >>> results = gradbound.load_results("outputs/reference")
        >>> sorted(results.query("experiment == 'table_1'").kind.unique())
        ['certificate', 'estimate']
    """
    import pandas as pd

    folder = Path(output_dir).expanduser()
    if not (folder / "runs").is_dir():
        raise StoreError(f"No runs are stored in {folder}: it has no runs/ folder.")
    rows = [row for run in merged_runs(folder) for row in result_rows(run)]
    return pd.DataFrame(rows, columns=columns_of(rows))


def weakest_kind(kinds: Iterable[str | None]) -> str | None:
    """A mean over seeds promises no more than the seed that promises least."""
    strength = {ESTIMATE: 0, MODEL_BASED: 1, CERTIFICATE: 2}
    return min(filter(None, kinds), key=lambda kind: strength.get(kind, -1), default=None)


@dataclass(frozen=True)
class BoundRows:
    """One bound's rows, one for each seed. `lam` is None if the seeds chose different λ."""

    bound: str | None
    lam: float | None
    rows: list[ResultRow]

    @property
    def kind(self) -> str | None:
        """The weakest of the seeds' kinds."""
        return weakest_kind(row.get("kind") for row in self.rows)

    def spread(self, column: str) -> Spread | None:
        """Of a column that is never negative, from its logarithm where that is stored."""
        if logs := numbers(self.rows, f"log10_{column}"):
            return Spread(tuple(logs))
        return Spread.of(values) if (values := numbers(self.rows, column)) else None


def over_seeds(group: SeedGroup) -> list[BoundRows]:
    """The group's rows, gathered by bound and λ.

    If all seeds were asked for the same λ and each gave one row at another, the bound chooses its
    own λ, and those rows belong together.
    """
    rows = [group.settings | row for run in group.runs for row in result_rows(run)]
    same_request = len({frozenset(run["config"]["lam"]) for run in group.runs}) == 1
    seeds, lambdas, gathered = defaultdict(list), defaultdict(set), defaultdict(list)
    for row in rows:
        seeds[row.get("bound")].append(row["seed"])
        lambdas[row.get("bound")].add(row.get("lam"))
    for row in rows:
        bound = row.get("bound")
        one_each = len(set(seeds[bound])) == len(seeds[bound])
        chosen = same_request and one_each and len(lambdas[bound]) > 1
        gathered[bound, None if chosen else row.get("lam")].append(row)
    return [BoundRows(bound, lam, members) for (bound, lam), members in gathered.items()]


def summary_rows(group: SeedGroup) -> Iterator[ResultRow]:
    """A row of summary.csv for each λ and bound."""
    settings = _with_short_names(group.settings)
    expected = {*group.missing_seeds, *(run["config"]["seed"] for run in group.runs)}
    for found in over_seeds(group):
        seeds, first = {row["seed"] for row in found.rows}, found.rows[0]
        summary = {key: settings[key] for key in SUMMARY_PLACE}
        summary |= {"lam": found.lam, "bound": found.bound, "kind": found.kind, "seeds": len(seeds)}
        summary["missing_seeds"] = " ".join(map(str, sorted(expected - seeds)))
        for name in ("complexity", "value"):
            values = spread.numbers() if (spread := found.spread(name)) else {}
            summary |= {f"{name}_{key}": values.get(key) for key in ("mean", "std", "log10_mean")}
        losses = numbers(found.rows, "mean_loss")
        summary["mean_loss"] = statistics.fmean(losses) if losses else None
        summary |= {key: first.get(key) for key in ("reduced", "setting_id")}
        yield summary | settings | {key: first[key] for key in ("loss", "delta")}


def curve_rows(run: Record) -> Iterator[ResultRow]:
    """A row of curves.csv for each tracked epoch and λ."""
    shared = _run_columns(run)
    first = {key: shared[key] for key in ("run_id", "experiment", "dataset", "model", "seed")}
    for point in run.get("curves", []):
        yield {**first, **point, "kind": ESTIMATE, **shared}
