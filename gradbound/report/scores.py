"""The scores of one generalisation measure: how well it orders a grid of nets by their gap."""

from collections.abc import Iterator
from itertools import chain, combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr, stdtrit

SCORES = ("tau", "granulated_tau", "sign_error", "cmi")
RESAMPLES = 1000
# An environment whose pairs have a smaller effective number is left out.
FEWEST_PAIRS = 12
# The bootstrap does not cover with fewer grid points. Fewer lines along a setting say too little.
FEWEST_POINTS, FEWEST_LINES = 8, 4
# These are the numbers of the grid points on a line, along which only one setting changes.
Line = np.ndarray
# A score, and the ends of its interval.
Score = tuple[float, float, float]


def _lines(points: pd.DataFrame, setting: str) -> list[Line]:
    others = [name for name in points if name != setting]
    lines = points.groupby(others).indices.values() if others else [np.arange(len(points))]
    return [line for line in lines if len(line) > 1]


def _tau(sums: np.ndarray) -> np.ndarray:
    """Compute τ-b from sums over pairs. A constant measure is a tie, but constant gaps give NaN."""
    concordance, untied_in_measure, untied_in_gap = sums
    return concordance / np.sqrt(np.where(untied_in_measure, untied_in_measure, 1) * untied_in_gap)


def _somers(sums: np.ndarray) -> np.ndarray:
    """Somers' D counts a measure's ties as guesses. τ-b forgives them in part."""
    concordance, _, untied_in_gap = sums
    return concordance / untied_in_gap


def _pair_sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each net of `second`, sum what τ-b needs over its pairs with the nets of `first`."""
    first, second = first[:, None], second[None]
    measure, gap = np.moveaxis((first > second).astype(np.int8) - (first < second), 2, 0)
    return np.stack([measure * gap, measure != 0, gap != 0], 2).sum(0)


def _environments(lines: list[list[Line]], seeds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the pairs of grid points that differ in one setting, and have enough pairs of nets."""
    for line in chain(*lines):
        yield from line[np.argwhere(np.triu(np.outer(seeds[line], seeds[line]) >= FEWEST_PAIRS, 1))]


def _sign_error(first: np.ndarray, second: np.ndarray, test_examples: int) -> float:
    """Score the environment of two grid points. It is NaN if their gaps cannot be told apart."""
    measure, gap = (first[:, None] - second[None]).reshape(-1, 2).T
    confidence = np.maximum(0, 1 - 2 * np.exp(-test_examples * gap**2 / 2)) ** 2
    weights = np.maximum(0, confidence - 0.5)
    if not weights.any() or weights.sum() ** 2 < (FEWEST_PAIRS - 1e-9) * (weights**2).sum():
        return np.nan
    return float(np.average((1 - np.sign(measure) * np.sign(gap)) / 2, weights=weights))


def _resampled(values: np.ndarray, points: int) -> Score:
    """The first value is the table's own, and the others are the bootstrap's."""
    if points < FEWEST_POINTS or np.isnan(values[0]):
        return values[0], np.nan, np.nan
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return values[0], min(low, values[0]), max(high, values[0])


def _granulated(means: np.ndarray, lines: list[list[Line]]) -> Score:
    """`means` has each grid point's mean measure and gap, and `lines` those of each setting."""
    every = ([_tau(_pair_sums(means[at], means[at]).sum(0)) for at in own] for own in lines)
    taus = [known for own in every if (known := [tau for tau in own if not np.isnan(tau)])]
    score = float(np.mean([np.mean(own) for own in taus])) if taus else np.nan
    if min(map(len, taus), default=0) < FEWEST_LINES:
        return score, np.nan, np.nan
    # One setting's lines share no net. Those of different settings do, so the errors of the
    # settings are added as if they were fully correlated. A further line of each sign keeps lines
    # that all agree from giving a certain score.
    errors = [np.std(np.append(own, [-1, 1]), ddof=1) / np.sqrt(len(own) + 2) for own in taus]
    reach = np.mean(stdtrit([len(own) + 1 for own in taus], 0.975) * errors)
    return score, max(-1, score - reach), min(1, score + reach)


def _cmi(means: np.ndarray, points: pd.DataFrame) -> float:
    """Return the least I(V_μ; V_g | U_S)/H(V_g | U_S) over the sets S of at most two settings."""
    first, second = np.nonzero(~np.eye(len(means), dtype=bool))
    signs = [np.sign(column[first] - column[second]).astype(np.int8) + 1 for column in means.T]
    ratios = []
    for given in chain(*(combinations(points, size) for size in range(3))):
        cell = (
            points.groupby(list(given)).ngroup().to_numpy() if given else np.zeros(len(points), int)
        )
        cells = cell.max(initial=0) + 1
        # With one pair for each condition, no gap is left to explain.
        if cells >= len(points):
            continue
        index = (cell[first] * cells + cell[second]) * 9 + 3 * signs[0] + signs[1]
        counts = np.bincount(index, minlength=9 * cells**2).reshape(-1, 3, 3)
        both, of_gap, of_measure, neither = (
            entr(counts.sum(a).astype(float)).sum() for a in ((), 1, 2, (1, 2))
        )
        if (entropy := of_gap - neither) > 1e-9:
            ratios.append(max(0.0, 1 - (both - of_measure) / entropy))
    return min(ratios, default=np.nan)


class Resampled:
    """A grid of nets, with the bootstrap's weights. The first of each are the table's own.

    The Bayesian bootstrap gives each grid point a weight, and a pair of points their product.
    """

    def __init__(self, grid: pd.DataFrame, seed: int) -> None:
        self.points = grid.drop_duplicates().sort_values(list(grid))
        self.point_of = grid.groupby(list(grid)).ngroup().to_numpy()
        self.generator = np.random.default_rng(seed)
        self.weights = self.generator.exponential(size=(len(self.points), 1 + RESAMPLES))
        self.weights[:, 0] = 1

    def by_point(self, nets: np.ndarray) -> list[np.ndarray]:
        return [nets[self.point_of == point] for point in range(len(self.points))]

    def prior(self) -> np.ndarray:
        """Draw Jeffreys's half a pair of points that is ordered rightly, and half that is not.

        Without them, a few points without an error would give a certain score.
        """
        pairs = self.generator.gamma(0.5, size=(2, 1 + RESAMPLES))
        pairs[:, 0] = 0
        return pairs

    def pair_sums(self, nets: np.ndarray, prior: np.ndarray) -> np.ndarray:
        right, wrong = prior
        pairs_of_nets = 2 * (len(nets) / max(1, len(self.points))) ** 2
        sums = pairs_of_nets * np.array([right - wrong, right + wrong, right + wrong])
        for own, weight in zip(self.by_point(nets), self.weights, strict=True):
            by_point = [np.bincount(self.point_of, column) for column in _pair_sums(own, nets).T]
            sums += weight * (np.array(by_point) @ self.weights)
        return sums


def _named(name: str, score: Score) -> dict[str, float]:
    return {name + end: value for end, value in zip(("", "_low", "_high"), score, strict=True)}


def differences(
    nets: np.ndarray, other: np.ndarray, grid: pd.DataFrame, seed: int
) -> dict[str, float]:
    """Subtract the τ and the Somers' D of the `other` measure, with both resampled alike."""
    resampled = Resampled(grid, seed)
    own, others = (resampled.pair_sums(each, resampled.prior()) for each in (nets, other))
    points = len(resampled.points)
    return {
        **_named("tau_difference", _resampled(_tau(own) - _tau(others), points)),
        **_named("somers_difference", _resampled(_somers(own) - _somers(others), points)),
    }


def scores(nets: np.ndarray, grid: pd.DataFrame, test_examples: int, seed: int) -> dict[str, Any]:
    """Score one measure. `nets` has the columns measure and gap, and `grid` each net's settings."""
    resampled = Resampled(grid, seed)
    points, weights, at = resampled.points, resampled.weights, resampled.by_point(nets)
    lines = [_lines(points, setting) for setting in points]
    # Rounding in a mean must not break a tie.
    means = np.array([[float(f"{mean:.12g}") for mean in own.mean(0)] for own in at]).reshape(-1, 2)
    right, wrong = prior = resampled.prior()
    taus, errors = _tau(resampled.pair_sums(nets, prior)), []
    for a, b in _environments(lines, np.bincount(resampled.point_of)):
        if not np.isnan(error := _sign_error(at[a], at[b], test_examples)):
            errors.append(error)
            right += (1 - error) * weights[a] * weights[b]
            wrong += error * weights[a] * weights[b]
    return {
        **_named("tau", _resampled(taus, len(points))),
        **_named("granulated_tau", _granulated(means, lines)),
        **_named("sign_error", _resampled(wrong / (right + wrong), len(points))),
        "worst_sign_error": max(errors, default=np.nan),
        "environments": len(errors),
        "cmi": _cmi(means, points),
    }
