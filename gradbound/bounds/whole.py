"""Whole bounds on E_q L_D for the posterior q = N(ŵ, σ_q² I) around the SGD solution."""

import math
from dataclasses import dataclass

import numpy as np

from gradbound.bounds import logspace


def isotropic_kl(count: int, distance_sq: float, variance: float, prior_variance: float) -> float:
    """KL(N(ŵ, variance·I) ‖ N(0, prior_variance·I)) in `count` dimensions, with ‖ŵ‖² given."""
    ratio = variance / prior_variance
    return (count * (ratio - 1 - math.log(ratio)) + distance_sq / prior_variance) / 2


def log_gap(log_complexity: float, kl: float, lam: float, delta: float) -> float:
    """Theorem 2.1: ln of (C + KL + ln(1/δ))/λ."""
    return float(np.logaddexp(log_complexity, math.log(kl - math.log(delta)))) - math.log(lam)


def log_whole_bound(empirical: float, log_of_gap: float) -> float:
    return float(np.logaddexp(logspace.log(empirical), log_of_gap))


def germain(empirical: float, kl: float, largest_loss: float, m: int, delta: float) -> float:
    """Germain et al. 2016, Corollary 2: B/(1 − e^(−B)) · (1 − exp(−E_q L_S − K/m))."""
    scale = largest_loss / -math.expm1(-largest_loss) if largest_loss > 0 else 1.0
    return scale * -math.expm1(-empirical - (kl - math.log(delta)) / m)


@dataclass(frozen=True)
class Candidate:
    """One σ_q. It is chosen by the `selection_` numbers, and the others come from fresh draws."""

    std: float
    kl: float
    selection_loss: float
    selection_max_loss: float
    loss: float
    loss_error: float
    max_loss: float


def best_for_theorem_2_1(candidates: list[Candidate], lam: float) -> Candidate:
    """C does not depend on q, so one choice serves every complexity term."""
    return min(candidates, key=lambda q: q.selection_loss + q.kl / lam)


def best_for_germain(
    candidates: list[Candidate], prior_max_loss: float, m: int, delta: float
) -> Candidate:
    return min(
        candidates,
        key=lambda q: germain(
            q.selection_loss, q.kl, max(prior_max_loss, q.selection_max_loss), m, delta
        ),
    )
