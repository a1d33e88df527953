"""results.csv, with a row for each run, λ and bound, and summary.csv, its means over seeds."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradbound.bounds.logspace import LOG_10, exp
from gradbound.errors import StoreError
from gradbound.report.spread import Spread
from gradbound.report.study import Cell, coordinates, merged_runs
from gradbound.report.terminal import reductions
from gradbound.store.records import Record

if TYPE_CHECKING:
    import pandas as pd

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


def result_rows(run: Record) -> Iterator[dict[str, Any]]:
    shared = coordinates(run) | run["statistics"] | run["scores"]
    shared |= {key: run[key] for key in ("run_id", "setting_id", "parameters", "m", "status")}
    shared |= {key: run["config"][key] for key in ("seed", "delta", "loss")}
    shared |= {"profile": run["labels"]["profile"], "reduced": reductions(run["labels"]["reduced"])}
    for row in run["rows"] or [{}]:
        extra: dict[str, Any] = {"note": "; ".join(filter(None, (row.get("note"), run["note"])))}
        if "log10_complexity" in row:
            extra["complexity"] = exp(row["log10_complexity"] * LOG_10)
        yield {key: value for key, value in (shared | row | extra).items() if value != ""}


def load_results(output_dir: str | os.PathLike[str]) -> "pd.DataFrame":
    """The table of results.csv, read from the stored runs. docs/reports.md lists its columns."""
    import pandas as pd

    folder = Path(output_dir).expanduser()
    if not (folder / "runs").is_dir():
        raise StoreError(f"No runs are stored in {folder}: it has no runs/ folder.")
    rows = [row for run in merged_runs(folder) for row in result_rows(run)]
    return pd.DataFrame(rows, columns=list(COLUMNS))


def summary_rows(cell: Cell) -> Iterator[dict[str, Any]]:
    by_bound = defaultdict(list)
    for run in cell.runs:
        for row in result_rows(run):
            # Each seed of the posterior gradient bound picks its own λ.
            lam = None if row.get("bound") == "posterior_gradient" else row.get("lam")
            by_bound[lam, row.get("bound")].append(row)
    for (lam, bound), rows in by_bound.items():
        seeds = {row["seed"] for row in rows}
        missing = sorted({*cell.missing_seeds, *(r["config"]["seed"] for r in cell.runs)} - seeds)
        summary = cell.at | {"lam": lam, "bound": bound, "kind": rows[0].get("kind")}
        summary |= {"seeds": len(seeds), "missing_seeds": " ".join(map(str, missing))}
        for name in ("complexity", "value"):
            logs = tuple(row[f"log10_{name}"] for row in rows if f"log10_{name}" in row)
            numbers = Spread(logs).numbers() if logs else {}
            summary |= {f"{name}_{key}": numbers.get(key) for key in ("mean", "std", "log10_mean")}
        losses = [row["mean_loss"] for row in rows if "mean_loss" in row]
        summary["mean_loss"] = statistics.fmean(losses) if losses else None
        yield summary | {key: rows[0].get(key) for key in ("reduced", "setting_id")}
