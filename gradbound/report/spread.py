"""Mean ± std over seeds of non-negative numbers that may be far outside float64."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gradbound.bounds.logspace import LOG_10, exp, log

# Beyond 10^this, seeds differ by orders of magnitude, and the exponents are what is compared.
EXPONENT_FORM_ABOVE = 12


def short_number(value: float, digits: int) -> str:
    return f"{value:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


@dataclass(frozen=True)
class Spread:
    log10_values: tuple[float, ...]

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        return cls(tuple(log(value) / LOG_10 for value in values))

    def scaled(self, factor: float) -> "Spread":
        return Spread(tuple(value + math.log10(factor) for value in self.log10_values))

    @property
    def seeds(self) -> int:
        return len(self.log10_values)

    def _log10_of(self, mean_weight: float, std_weight: float) -> float:
        top = max(self.log10_values)
        if top == -math.inf:
            return top
        relative = 10 ** (np.array(self.log10_values) - top)
        std = relative.std(ddof=1) if self.seeds > 1 else 0.0
        return top + log(float(mean_weight * relative.mean() + std_weight * std)) / LOG_10

    @property
    def log10_mean(self) -> float:
        return self._log10_of(1, 0)

    @property
    def mean(self) -> float:
        return exp(self.log10_mean * LOG_10)

    @property
    def std(self) -> float | None:
        """The sample standard deviation; one seed has none."""
        return exp(self._log10_of(0, 1) * LOG_10) if self.seeds > 1 else None

    def log10_band(self) -> tuple[float, float]:
        """Mean ± std. A log axis has no room below zero, so it stops at the smallest seed there."""
        low = self._log10_of(1, -1)
        return low if low > -math.inf else min(self.log10_values), self._log10_of(1, 1)

    def numbers(self) -> dict[str, float | None]:
        return {
            "mean": self.mean,
            "std": self.std,
            "log10_mean": self.log10_mean,
            "seeds": self.seeds,
        }

    def __str__(self) -> str:
        if self.log10_mean > EXPONENT_FORM_ABOVE:
            logs = np.array(self.log10_values)
            spread = f" ± {short_number(logs.std(ddof=1), 2)}" if self.seeds > 1 else ""
            return f"10^({short_number(logs.mean(), 3)}{spread})"
        std = self.std
        return short_number(self.mean, 4) + ("" if std is None else f" ± {short_number(std, 2)}")
