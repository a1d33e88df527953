"""The table with a row for each trained net, which Python and the report both rank."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gradbound.measure.catalogue import DISAGREEMENT, MEASURES
from gradbound.store.records import Measured

# A net that errs on more than this share of guessing's errors in training did not fit.
MOST_OF_GUESSING = 0.5


def net_row(
    scores: Mapping[str, float], measured: Measured | None, classes: int, stop_loss: float | None
) -> dict[str, Any]:
    """Describe a net by its `scores`, which a diverged one lacks, and by its measures.

    One that has learnt nothing has no gap and tiny gradients, and so would top most measures.
    """
    row: dict[str, Any] = {"fitted": False}
    if scores:
        error = round(1 - scores["train_accuracy"], 10)
        balanced = 1 - 1 / classes
        guessing = measured.get("baseline_error", balanced) if measured else balanced
        has_learnt = error <= MOST_OF_GUESSING * guessing
        row["fitted"] = scores["train_loss"] <= stop_loss if stop_loss else has_learnt
        row["train_error"], row["train_loss"] = error, float(f"{scores['train_loss']:.7g}")
        row["scores"] = tuple(scores.values())
        row["gap"] = round(scores["train_accuracy"] - scores["test_accuracy"], 10)
    if measured:
        reasons = (f"{name}: {why}" for name, why in measured["not_applicable"].items())
        row |= {"test_examples": measured["test_examples"], "not_applicable": "; ".join(reasons)}
        row |= measured["values"] | {"predictions": measured.get("predictions")}
    return row


def _disagreements(rows: Sequence[Mapping[str, Any]], settings: Sequence[str]) -> list[float]:
    """Give each net that fitted its mean disagreement with the other seeds of its setting."""
    seeds: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        if row["fitted"] and row.get("predictions"):
            seeds.setdefault(repr([row.get(key) for key in settings]), []).append(index)
    found: list[list[float]] = [[] for _ in rows]
    for a, b in (pair for own in seeds.values() for pair in itertools.permutations(own, 2)):
        found[a].append(np.not_equal(rows[a]["predictions"], rows[b]["predictions"]).mean())
    return [round(float(np.mean(own)), 10) if own else np.nan for own in found]


def net_table(
    rows: Sequence[Mapping[str, Any]], settings: Sequence[str], reads: Mapping[str, str]
) -> pd.DataFrame:
    """Its `attrs` name the `settings` that vary, and say what each measure `reads`."""
    # Two files with the very same losses hold one net, as `best.pt` and its epoch's file do.
    distinct: dict[object, Mapping[str, Any]] = {}
    for index, row in enumerate(rows):
        distinct.setdefault((row.get("file") and row.get("scores")) or index, row)
    rows = list(distinct.values())
    table = pd.DataFrame(rows).drop(columns=["predictions", "scores"], errors="ignore")
    varied = [key for key in settings if table[key].astype(str).nunique(dropna=False) > 1]
    table[DISAGREEMENT] = _disagreements(rows, varied)
    table = table.loc[:, (table.notna() & table.ne("")).any() | table.columns.isin(varied)]
    reads = {**reads, DISAGREEMENT: MEASURES[DISAGREEMENT]}
    table.attrs = {"settings": varied, "reads": {k: v for k, v in reads.items() if k in table}}
    return table
