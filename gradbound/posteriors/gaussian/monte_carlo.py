"""The posterior's empirical 0-1 risk from N independent weight draws.

The Chernoff bound needs independent terms in [0, 1] whose mean is the empirical risk, not
identical ones. So each draw need only classify one example, or one block of examples.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradbound.measure.examples import Examples
from gradbound.measure.runtime import full_precision, seeded
from gradbound.posteriors.gaussian.net import StochasticNet, noisy_forward
from gradbound.progress import progress

USUAL_DRAWS, FEWEST_DRAWS = 150_000, 2_000
# By default N is lowered for nets so large that drawing their weights would take over a minute.
DEFAULT_DRAWN_FLOATS = 5e9


@dataclass(frozen=True)
class Schedule:
    """`draws` blocks of `block` examples: whole passes, or else sampled with replacement."""

    draws: int
    block: int
    passes: int | None


@dataclass(frozen=True)
class RiskEstimate:
    risk: float
    draws: int


def schedule(n: int, wanted: int, shares_draws: bool) -> Schedule:
    """At least `wanted` draws. It depends on sizes only, so N is fixed before any draw."""
    if wanted >= n or not shares_draws:
        passes = math.ceil(wanted / n)
        return Schedule(passes * n, 1, passes)
    block = max(size for size in range(1, n // wanted + 1) if n % size == 0)
    if n // block <= 2 * wanted:
        return Schedule(n // block, block, 1)
    return Schedule(wanted, math.ceil(n / wanted), None)


def count_errors(logits: Tensor, labels: Tensor) -> Tensor:
    """A prediction from NaN logits counts as wrong."""
    return ((logits.argmax(-1) != labels) | logits.isnan().any(-1)).sum()


def _dense_errors(net: StochasticNet, local: list[str], examples: Examples, passes: int) -> Tensor:
    errors = examples.y.new_zeros(())
    for chunk in progress(list(examples.chunks(2 * examples.chunk_size)), "Monte Carlo", "chunk"):
        first_moments: list[Tensor] = []
        for _ in range(passes):
            logits = noisy_forward(net.model, net.q, local, {}, chunk.x, first_moments)
            errors += count_errors(logits, chunk.y)
    return errors


@torch.no_grad()
def estimate_risk(
    net: StochasticNet, examples: Examples, draws: int | None, seed: int, purpose: str = "bound"
) -> RiskEstimate:
    with seeded(seed, "monte carlo", purpose), full_precision():
        local, shared = net.partition(examples.x)
        if draws is None:
            drawn = sum(net.q.mean[name].numel() for name in shared)
            draws = max(FEWEST_DRAWS, min(USUAL_DRAWS, int(DEFAULT_DRAWN_FLOATS / max(drawn, 1))))
        n, plan = len(examples), schedule(len(examples), draws, bool(shared))
        if not shared and plan.passes:
            errors = _dense_errors(net, local, examples, plan.passes)
            return RiskEstimate(int(errors) / plan.draws, plan.draws)
        if plan.passes:
            order = torch.arange(n).repeat(plan.passes)
        else:
            order = torch.randint(n, (plan.draws * plan.block,))
        at_once = net.blocks_at_once(shared, plan.block, examples.chunk_size)
        errors = examples.y.new_zeros(())
        blocks = order.to(examples.y.device).view(plan.draws, plan.block)
        for indices in progress(blocks.split(at_once), "Monte Carlo", "chunk"):
            logits = net.block_logits(examples.x[indices], local, shared)
            errors += count_errors(logits, examples.y[indices])
        return RiskEstimate(int(errors) / len(order), plan.draws)
