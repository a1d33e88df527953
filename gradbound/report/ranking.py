"""Ranking generalisation measures, and the baselines that cost nothing, over a table of nets."""

import logging
import numbers
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from gradbound.checks import COUNT, SEED, TEXT, some
from gradbound.errors import DataError, SettingError
from gradbound.measure.catalogue import LOGARITHMS, STANDARD
from gradbound.progress import counted
from gradbound.report.scores import differences, scores

log = logging.getLogger(__name__)

BASELINE, USUAL_TEST_EXAMPLES = "nothing: a baseline", 10_000


def _levels(column: pd.Series) -> np.ndarray:
    """Number a setting's values, which may be lists, whatever the rows' order. None equals NaN."""
    values = [value if isinstance(value, Hashable) else repr(value) for value in column]
    codes, distinct = pd.factorize(pd.Series(values, dtype=object))
    names = [repr(float(v)) if isinstance(v, numbers.Real) else str(v) for v in distinct]
    return np.append(np.argsort(np.argsort(names, kind="stable")), -1).astype(int)[codes]


def _numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    try:
        values = table[column].to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The column {column!r} must hold numbers: {error}") from error
    if np.isinf(values).any():
        raise DataError(f"The column {column!r} holds infinite values. Give their logarithms.")
    return values


def _measure(table: pd.DataFrame, name: str, by_size: bool) -> np.ndarray:
    """Q/m orders nets as the published √(Q/m) does."""
    values = _numbers(table, name)
    if not (by_size and name in STANDARD):
        return values
    sizes = _numbers(table, "m")
    return values - np.log(sizes) if name in LOGARITHMS else values / sizes


def _baselines(
    table: pd.DataFrame, settings: Sequence[str], gaps: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """The training error and loss, and each setting, take the sign that suits them."""
    if "parameters" in table:
        yield "fewer parameters", -_numbers(table, "parameters")
    for key in (*table.columns.intersection(["train_error", "train_loss"]), *settings):
        levels, numeric = _levels(table[key]), pd.to_numeric(table[key], errors="coerce")
        is_ordered = numeric.notna().all()
        if len(set(levels)) == 2 or (is_ordered and len(set(levels)) > 2):
            values = numeric.to_numpy(float) if is_ordered else levels.astype(float)
            is_reversed = kendalltau(values, gaps, nan_policy="omit")[0] < 0
            word = ("lower" if is_reversed else "higher") if is_ordered else "the choice of"
            yield f"{word} {key}", -values if is_reversed else values


def _best_first(ranking: pd.DataFrame) -> pd.DataFrame:
    """Measures that read held-out examples have an advantage, so they stand apart, last."""
    found = ranking.sort_values("tau", ascending=False, kind="stable")
    found = found.sort_values("reads", key=lambda r: r.str.startswith("held"), kind="stable")
    return found.reset_index(drop=True)


def _fitted(table: pd.DataFrame) -> pd.DataFrame:
    if "fitted" not in table:
        return table
    if not table.fitted.isin([True, False]).all():
        raise DataError("The column 'fitted' must say True or False of each net.")
    table = table.astype({"fitted": bool})
    if len(table) and not table.fitted.any():
        raise DataError(
            f"None of the {len(table)} nets fitted its training data. To rank them all the same, "
            "set their column `fitted` to True."
        )
    if left_out := int((~table.fitted).sum()):
        log.warning(
            "Left out, as they did not fit their training data: %s.", counted(left_out, "net")
        )
    return table[table.fitted]


def rank_measures(
    table: pd.DataFrame,
    measures: Sequence[str] | None = None,
    settings: Sequence[str] | None = None,
    gap: str = "gap",
    test_examples: int | None = None,
    seed: int = 0,
    *,
    baselines: bool | None = None,
    against: str | None = None,
) -> pd.DataFrame:
    """Score how well each measure predicts the generalisation gap, over a table of nets.

    `tau` is Kendall's τ-b over all nets. `granulated_tau` first averages each grid point's seeds.
    It is the mean τ over the lines of the grid along which one setting changes, and then over the
    settings (Jiang et al. 2020). A measure that is constant on a line scores 0 there. `sign_error`
    is the mean over environments, which are two grid points that differ in one setting, of the
    weighted share of pairs of nets that the measure orders wrongly (Dziugaite et al. 2020). A tie
    counts half. An environment needs 12 pairs whose gaps clearly differ, so with fewer than four
    seeds the sign error is NaN. `cmi` is the score of the 2020 competition on predicting
    generalisation, as a share: the least conditional mutual information between the signs of the
    differences in measure and gap, given at most two settings. It is blind to the measure's sign.

    A table from `measure_checkpoints` needs no further argument. Its measures then come best first,
    among the baselines that cost nothing: fewer parameters, and with their better sign the training
    error, the training loss and each setting. If a table's training sizes `m` differ, a standard Q
    is ranked as Q/m.

    Args:
        table: A DataFrame with a row for each net. Rows with the same settings are its seeds.
            Those whose column `fitted` is false are left out, and `attrs["unfitted"]` counts them.
        measures: The columns to score. A net is left out of the scores of a measure that it lacks.
        settings: The columns that span the grid, without the seed.
        gap: The column of test error less training error, as a share and not in per cent.
        test_examples: The size of the test set, which decides which gaps clearly differ. By default
            it is read from the column of that name, or else 10,000.
        seed: Decides the resampling.
        baselines: Add the baselines' rows. By default they come if `measures` is not given.
        against: A measure whose τ is subtracted from each one's, in `tau_difference`. The
            column `somers_difference` does so with Somers' D, which counts a measure's ties as
            guesses. τ-b forgives them in part, which favours a setting with few values.

    Returns:
        A row for each measure, in the order given. Each score has a 95% interval, in `…_low` and
        `…_high`, which describes this grid and not all nets. For `tau` and `sign_error` it is a
        Bayesian bootstrap of the grid points, and NaN with fewer than eight. For `granulated_tau`
        it is a conservative t interval over the lines, and NaN unless each setting that varies has
        four. Then come `worst_sign_error`, `cmi`, and the counts of `environments` and `nets`.

    Examples:
        >>> import pandas as pd, gradbound
        >>> nets = pd.DataFrame({"depth": [2, 3, 4], "norm": [1, 9, 4], "gap": [0.1, 0.2, 0.3]})
        >>> round(float(gradbound.rank_measures(nets, ["norm"], ["depth"]).tau[0]), 3)
        0.333
    """
    known, whole = getattr(table, "attrs", {}), pd.DataFrame(table)
    reads, is_complete, table = known.get("reads", {}), measures is None, _fitted(whole)
    if not reads and (measures is None or settings is None):
        raise SettingError("Name the columns that are `measures`, and those that are `settings`.")
    measures = some(TEXT).check("measures", list(reads) if measures is None else measures)
    settings = known["settings"] if settings is None else some(TEXT).check("settings", settings)
    for name in (*measures, *settings, gap, against or gap):
        if name not in whole:
            raise DataError(f"The table has no column {name!r}, only {', '.join(map(str, whole))}.")
    if whole.empty:
        raise DataError("The table has no rows, so there are no nets to rank.")
    sizes = _numbers(table, "m") if "m" in table else np.ones(1)
    by_size, seed = bool(len(set(sizes)) > 1 and min(sizes) > 1), SEED.check("seed", seed)
    if by_size and is_complete and "dataset.train_size" not in settings:
        settings = list(dict.fromkeys([*settings, "m"]))
    if test_examples is None:
        test_examples = (
            table.test_examples.min() if "test_examples" in table else USUAL_TEST_EXAMPLES
        )
    test_examples, gaps = COUNT.check("test_examples", test_examples), _numbers(table, gap)
    if (np.abs(gaps) > 1).any():
        raise DataError(f"{gap!r} must be a difference of two error rates, between −1 and 1.")
    levels = {name: _levels(table[name]) for name in settings}
    grid = pd.DataFrame(levels or {"": np.zeros(len(table))})
    columns = [(name, reads.get(name, ""), _measure(table, name, by_size)) for name in measures]
    if is_complete if baselines is None else baselines:
        columns += [(name, BASELINE, v) for name, v in _baselines(table, settings, gaps)]
    rows = []
    for name, what, values in columns:
        nets = np.column_stack([values, gaps])
        kept = ~np.isnan(nets).any(1)
        row = {"measure": name} | ({"reads": what} if reads or baselines else {})
        with np.errstate(invalid="ignore"):
            row |= scores(nets[kept], grid[kept], test_examples, seed) | {"nets": kept.sum()}
            if against:
                other = np.column_stack([_measure(table, against, by_size), gaps])
                kept &= ~np.isnan(other[:, 0])
                row |= differences(nets[kept], other[kept], grid[kept], seed)
        rows.append(row)
    ranking = _best_first(pd.DataFrame(rows)) if is_complete else pd.DataFrame(rows)
    ranking.attrs = {"unfitted": len(whole) - len(table)}
    return ranking
