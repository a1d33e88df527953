"""The KL divergence of two coins, and its inverse, rounded outwards."""

import math

from gradbound.checks import Rule, number

RATE = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
BUDGET = number("a number of at least 0", lambda value: value >= 0) | Rule(
    "infinity", lambda value: value == math.inf
)
# A thousand times the rounding error of `binary_kl`, and far below any digit that is reported.
_MARGIN = 1e-12


def _part(r: float, p: float, difference: float) -> float:
    """r ln(r/p) + p − r, which is never negative, so the two parts of kl cannot cancel."""
    if r == 0:
        return p
    if p == 0:
        return math.inf
    if abs(difference) < 0.25 * r:
        x = difference / r
        return difference * x * sum((-x) ** (n - 2) / n for n in range(30, 1, -1))
    log_ratio = math.log(p / r) if r > 1e-290 else math.log(p) - math.log(r)
    return difference - r * log_ratio


def binary_kl(r: float, p: float) -> float:
    """kl(r‖p), the KL divergence between coins of bias r and p."""
    return _part(r, p, p - r) + _part(1 - r, 1 - p, r - p)


def kl_inverse(r: float, c: float) -> float:
    """The largest p with kl(r‖p) ≤ c, rounded up.

    kl(r‖p) = r ln(r/p) + (1 − r) ln((1 − r)/(1 − p)) is the divergence between two coins. This
    inverse turns the PAC-Bayes-kl inequality into a bound (Langford and Seeger 2001).

    Args:
        r: An empirical risk, from 0 to 1.
        c: The budget in nats, such as (KL + ln(2√n/δ))/n.

    Examples:
        >>> import gradbound
        >>> round(gradbound.kl_inverse(0.1, 0.05), 4)
        0.2201
    """
    r, c = RATE.check("r", r), BUDGET.check("c", c)
    if c == 0:
        return r
    budget = max(c, 1e-290) * (1 + _MARGIN)
    low, high = r, 1.0
    while low < (middle := (low + high) / 2) < high:
        if binary_kl(r, middle) > budget:
            high = middle
        else:
            low = middle
    return high


def kl_inverse_lower(r: float, c: float) -> float:
    """The smallest p with kl(r‖p) ≤ c, rounded down."""
    return max(0.0, 1 - kl_inverse(min(1.0, math.nextafter(1 - r, 2)), c) - 2**-53)
