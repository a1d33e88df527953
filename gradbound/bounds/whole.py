"""Whole bounds on E_q L_D for the posterior q = N(ŵ, σ_q² I) around the trained weights."""

import math
from dataclasses import dataclass

import numpy as np

from gradbound.bounds import logspace
from gradbound.bounds.complexity import Complexity
from gradbound.bounds.evidence import Candidate, Evidence
from gradbound.bounds.kinds import ESTIMATE


@dataclass(frozen=True)
class Bound:
    """A bound on the posterior's expected loss, or None with the reason in `note`.

    `posterior` holds its empirical loss and KL. `log_gap` is ln(value − empirical loss), given
    where `value` may be beyond float64.
    """

    value: float | None
    kind: str = ESTIMATE
    note: str = ""
    posterior: Candidate | None = None
    complexity: Complexity | None = None
    log_gap: float | None = None

    @property
    def log10_value(self) -> float | None:
        """It stays finite where `value` does not."""
        if self.log_gap is None or self.posterior is None:
            return None if self.value is None else logspace.log10(self.value)
        return _log_sum(self.posterior.loss, self.log_gap) / logspace.LOG_10

    def __repr__(self) -> str:
        if self.log10_value is None:
            return f"undefined: {self.note}"
        about = "; ".join(filter(None, (self.kind, self.note)))
        return f"expected loss ≤ {logspace.format_log10(self.log10_value)} ({about})"


def _log_sum(value: float, log_other: float) -> float:
    return float(np.logaddexp(logspace.log(value), log_other))


def isotropic_kl(count: int, distance_sq: float, variance: float, prior_variance: float) -> float:
    """KL(N(ŵ, variance·I) ‖ N(0, prior_variance·I)) in `count` dimensions, with ‖ŵ‖² given."""
    ratio = variance / prior_variance
    return (count * (ratio - 1 - math.log(ratio)) + distance_sq / prior_variance) / 2


def theorem_2_1(complexity: Complexity, evidence: Evidence) -> Bound:
    """E_q L_S + (C + KL + ln(1/δ))/λ. Without a posterior, the bound holds C alone."""
    q = evidence.posterior
    if q is None or complexity.log_value is None:
        return Bound(None, complexity.kind, complexity.note, complexity=complexity)
    assert evidence.delta is not None
    log_sum = _log_sum(q.kl - math.log(evidence.delta), complexity.log_value)
    log_gap = log_sum - math.log(evidence.lam)
    value = logspace.exp(_log_sum(q.loss, log_gap))
    return Bound(value, complexity.kind, complexity.note, q, complexity, log_gap)


def germain_value(empirical: float, kl: float, largest_loss: float, m: int, delta: float) -> float:
    """B/(1 − e^(−B)) · (1 − exp(−E_q L_S − (KL + ln(1/δ))/m)), for losses up to B."""
    scale = largest_loss / -math.expm1(-largest_loss) if largest_loss > 0 else 1.0
    return scale * -math.expm1(-empirical - (kl - math.log(delta)) / m)


def germain(evidence: Evidence) -> Bound | None:
    """Germain et al. 2016, Corollary 2. B covers the prior's losses and the posterior's."""
    delta = evidence.delta
    if not evidence.candidates or delta is None:
        return None
    if evidence.lam != evidence.m:
        return Bound(None, note="λ is outside the corollary's range, λ = m")

    def value(loss: float, kl: float, max_loss: float) -> float:
        return germain_value(loss, kl, max(evidence.max_loss, max_loss), evidence.m, delta)

    q = min(evidence.candidates, key=lambda q: value(q.selection_loss, q.kl, q.selection_max_loss))
    return Bound(value(q.loss, q.kl, q.max_loss), posterior=q)
