"""The test-set bound: a certificate for a fixed checkpoint, from examples that it never saw."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradbound.bounds.kinds import CERTIFICATE
from gradbound.bounds.risk import binomial_upper, rounded_up
from gradbound.checks import COUNT, PROBABILITY
from gradbound.measure.examples import Examples
from gradbound.measure.inspection import check_model, private_copy
from gradbound.measure.runtime import isolated
from gradbound.posteriors.certifying.sample import independent_examples
from gradbound.posteriors.gaussian.monte_carlo import count_errors


@dataclass(frozen=True)
class HeldOutBound:
    risk_bound: float
    errors: int
    n: int
    delta: float
    kind: str = CERTIFICATE

    @property
    def confidence(self) -> float:
        return 1 - self.delta

    @property
    def empirical_risk(self) -> float:
        return self.errors / self.n

    def __str__(self) -> str:
        return (
            f"0-1 risk ≤ {rounded_up(self.risk_bound)} with confidence {self.confidence:.12g} "
            f"({self.kind}; {self.errors:,} errors on {self.n:,} held-out examples)"
        )


@torch.no_grad()
def held_out_bound(
    model: nn.Module, examples: Examples, delta: float, choices: int
) -> HeldOutBound:
    chunks = examples.chunks(examples.chunk_size)
    errors = int(sum(count_errors(model(chunk.x.clone()), chunk.y) for chunk in chunks))
    n = len(examples)
    return HeldOutBound(binomial_upper(errors, n, delta / choices), errors, n, delta)


def test_set_bound(
    model: nn.Module, held_out: Any, delta: float = 0.035, choices: int = 1
) -> HeldOutBound:
    """The exact binomial bound on the 0-1 risk of the model as it is.

    `held_out` must not have trained the model. If it chose among checkpoints, `choices` is
    their number.
    """
    delta, choices = PROBABILITY.check("delta", delta), COUNT.check("choices", choices)
    with isolated():
        network = private_copy(model)
        examples = independent_examples(held_out, network)
        check_model(network, examples)
        return held_out_bound(network, examples, delta, choices)


# pytest would collect it from any test module that imports it.
test_set_bound.__test__ = False  # type: ignore[attr-defined]
