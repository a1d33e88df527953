"""What was measured at draws from one prior, from which every bound of the paper follows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradbound.bounds.catalogue import complexities
from gradbound.bounds.complexity import Complexity
from gradbound.bounds.draws import summarise
from gradbound.bounds.evidence import Candidate, Evidence
from gradbound.checks import COUNT, POSITIVE
from gradbound.store.files import Artifact


@dataclass(frozen=True)
class PriorProbe:
    """Draws from N(0, variance·I), each probed on the same examples.

    `note` says what the gradients are by, if some inputs are whole numbers.
    """

    variance: float | None
    blocks: Iterable[Artifact] = field(repr=False)
    linear_weights: int | None = field(repr=False)
    note: str = ""

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """These are the losses, gradient norms, label balance and full over diagonal G."""
        return summarise(self.blocks, [], 1).statistics()

    @property
    def mean_loss(self) -> float:
        """The loss, averaged over the draws and the examples."""
        return float(self.statistics["mean_loss"])

    @property
    def mean_grad_sq(self) -> float:
        """E ‖∇ₓℓ‖² over the draws and the examples."""
        return float(self.statistics["mean_grad_sq"])

    def evidence(
        self,
        lams: Sequence[float],
        m: int,
        delta: float | None = None,
        candidates: Sequence[Candidate] = (),
    ) -> list[Evidence]:
        """Gather what the bounds need at each λ. With posteriors, they become whole bounds."""
        summary, linear = summarise(self.blocks, lams, m), self.linear_weights
        return [Evidence(summary, lam, m, self.variance, linear, delta, candidates) for lam in lams]

    def bounds(self, lam: float, m: int) -> dict[str, Complexity]:
        """Estimate the complexity term C(λ, p) of each bound, by the name that results.csv uses."""
        lam, m = POSITIVE.check("lam", lam), COUNT.check("m", m)
        return complexities(*self.evidence([lam], m))

    def diagnostics(self, lam: float, m: int) -> dict[str, Any]:
        """Return `statistics`, and the shares of draws with Φ > T and with Φ > T + R."""
        return self.statistics | summarise(self.blocks, [lam], m).exceedances(lam)
