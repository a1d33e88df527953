"""Upper estimates of Theorem 2.1's complexity term C(λ, p) = ln E_p e^Φ.

To add one, write a function of a `Setting` and list it in `COMPLEXITIES`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradbound.bounds import logspace
from gradbound.bounds.draws import Summary
from gradbound.bounds.kinds import ESTIMATE
from gradbound.bounds.terms import Terms, log_on_average

# g² of NLL and of the multiclass hinge loss: a gradient by the logits is a difference of two
# probability vectors.
LIPSCHITZ_SQUARED = 2.0


@dataclass(frozen=True)
class Complexity:
    """C by its natural logarithm, or None with the reason in `note`."""

    log_value: float | None
    note: str = ""
    draws: int | None = None
    largest_share: float | None = None
    kind: str = ESTIMATE

    @property
    def value(self) -> float | None:
        return None if self.log_value is None else logspace.exp(self.log_value)

    @property
    def log10_value(self) -> float | None:
        return None if self.log_value is None else self.log_value / logspace.LOG_10

    def __repr__(self) -> str:
        if self.log10_value is None:
            return f"undefined: {self.note}"
        share = f"; {self.draws} draws, largest {self.largest_share:.0%}" if self.draws else ""
        return f"C = {logspace.format_log10(self.log10_value)} ({self.kind}{share})"


@dataclass(frozen=True)
class Setting:
    """`linear_weights` is kd, given only for a linear model, a Gaussian prior and g = √2."""

    summary: Summary
    lam: float
    m: int
    prior_variance: float | None = None
    linear_weights: int | None = None

    @property
    def has_gradients(self) -> bool:
        return "mean_s" in self.summary.per_draw

    @property
    def terms(self) -> list[Terms]:
        return self.summary.terms[self.lam]


def _outside(limit: str) -> Complexity:
    return Complexity(None, f"λ is outside the theorem's range, {limit}")


def _over_draws(log_exponents: Sequence[float | None]) -> Complexity:
    """The log-mean-exp, which is within ln N of the largest draw."""
    logs = np.array(log_exponents, np.float64)
    return Complexity(logspace.log_log_mean_exp(logs), "", len(logs), logspace.largest_share(logs))


def _linear_u(setting: Setting) -> float:
    """u = λ² g² σ_y² σ_p² / m."""
    assert setting.summary.largest_variance is not None and setting.prior_variance is not None
    variances = setting.summary.largest_variance * setting.prior_variance
    return setting.lam**2 * LIPSCHITZ_SQUARED * variances / setting.m


def theorem_3_4(setting: Setting) -> Complexity | None:
    """C ≤ −(kd/2) ln(1 − u) for u < 1: the Gaussian integral of equation (23), done exactly."""
    if setting.linear_weights is None:
        return None
    u = _linear_u(setting)
    if u >= 1:
        return _outside(f"λ < {setting.lam / math.sqrt(u):.5g}")
    return Complexity(logspace.log(-setting.linear_weights / 2 * math.log1p(-u)))


def theorem_3_4_printed(setting: Setting) -> Complexity | None:
    """Equation (22): C ≤ kd ln √(4/3) for u ≤ 1/16."""
    if setting.linear_weights is None:
        return None
    u = _linear_u(setting)
    if u > 1 / 16:
        return _outside(f"λ ≤ {setting.lam / math.sqrt(16 * u):.5g}")
    return Complexity(math.log(setting.linear_weights * math.log(4 / 3) / 2))


def theorem_3_5(setting: Setting) -> Complexity:
    """Equation (25): U, with L and G at their maxima over the draws."""
    if setting.lam > setting.m:
        return _outside("λ ≤ m")
    per_draw = setting.summary.per_draw
    maxima = (float(per_draw["mean_loss"].max()), float(per_draw["mean_s"].max()))
    return Complexity(log_on_average(*maxima, setting.lam, setting.m))


def theorem_3_6(setting: Setting) -> Complexity:
    """Equation (26): C ≤ ln E_p e^U."""
    if setting.lam > setting.m:
        return _outside("λ ≤ m")
    return _over_draws([terms.log_on_average for terms in setting.terms])


def jensen(setting: Setting) -> Complexity:
    """ln E_p e^J, for any λ."""
    return _over_draws([terms.log_jensen for terms in setting.terms])


def lemma_3_3(setting: Setting) -> Complexity:
    """Equation (20): ln E_p e^T, which assumes balanced labels."""
    return _over_draws([logspace.log(terms.gradient) for terms in setting.terms])


def lemma_3_3_with_labels(setting: Setting) -> Complexity:
    """ln E_p e^(T + R)."""
    return _over_draws([logspace.log(terms.gradient + terms.label) for terms in setting.terms])


def direct(setting: Setting) -> Complexity:
    """ln E_p e^Φ, the definition of C."""
    return _over_draws([logspace.log(terms.log_mgf) for terms in setting.terms])


def _bounded_loss(setting: Setting, divisor: int) -> Complexity:
    largest_loss = float(setting.summary.per_draw["max_loss"].max())
    return Complexity(2 * logspace.log(setting.lam * largest_loss) - math.log(divisor * setting.m))


def alquier(setting: Setting) -> Complexity:
    """Alquier et al. 2016 as the paper has it: C ≤ λ²B²/(2m), B the largest loss seen."""
    return _bounded_loss(setting, 2)


def alquier_hoeffding(setting: Setting) -> Complexity:
    """The same with Hoeffding's constant: C ≤ λ²B²/(8m)."""
    return _bounded_loss(setting, 8)


COMPLEXITIES: dict[str, Callable[[Setting], Complexity | None]] = {
    function.__name__: function
    for function in (
        theorem_3_4,
        theorem_3_4_printed,
        theorem_3_5,
        theorem_3_6,
        jensen,
        lemma_3_3,
        lemma_3_3_with_labels,
        direct,
        alquier,
        alquier_hoeffding,
    )
}


def complexities(setting: Setting) -> dict[str, Complexity]:
    """Every complexity term that applies to this model and to what was measured."""
    functions = COMPLEXITIES.values() if setting.has_gradients else (alquier, alquier_hoeffding)
    found = {function.__name__: function(setting) for function in functions}
    return {name: complexity for name, complexity in found.items() if complexity is not None}


def theorem_3_6_by_draws(setting: Setting) -> dict[int, float]:
    """log₁₀ of the estimate from the first 1, 2, 4, … draws, and from all."""
    logs = np.array([terms.log_on_average for terms in setting.terms], np.float64)
    counts = sorted({2**power for power in range(len(logs).bit_length())} | {len(logs)})
    return {count: logspace.log_log_mean_exp(logs[:count]) / logspace.LOG_10 for count in counts}
