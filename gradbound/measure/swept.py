"""Each example's loss and gradient sizes at several prior variances of one ReLU net."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gradbound.adapt.examples import Examples
from gradbound.adapt.losses import Loss
from gradbound.fast import CnnSweep, MlpSweep, dense
from gradbound.measure.chunks import chunk_size, in_chunks
from gradbound.measure.covariance import Covariance, Diagonal, Isotropic
from gradbound.measure.gradients import draw_rows, example_losses, squared_sizes

# Enough examples for one draw of a small net to fill a GPU.
GPU_CHUNK = 16_384
# Nothing as wide as the inputs is then made, and long products are faster.
GRAM_CHUNK = 4096
# From gradients by the first layer's outputs, and the labels, to the rows s and ‖∇ₓℓ‖².
Squares = Callable[[Tensor, Tensor], Tensor]


def _by_grams(weight: Tensor, covariance: Covariance, examples: Examples) -> Squares | None:
    """With ∇ₓℓ = Wᵀg, s is gᵀ(WΣWᵀ)g. Return None if those matrices cost more than they save."""
    width, inputs = weight.shape
    if not weight.is_cpu or not isinstance(covariance, Diagonal | Isotropic):
        return None
    variances = list(covariance.variances.to(weight)) if isinstance(covariance, Diagonal) else []
    if 2 * width > inputs or 2 * width * (len(variances) + 1) > len(examples):
        return None
    plain, *by_class = (dense(weight * row, weight) for row in (1.0, *variances))

    def quadratic(gradients: Tensor, gram: Tensor) -> Tensor:
        # Rounding could take a value near zero below it.
        return dense(gradients, gram).mul_(gradients).sum(1).clamp_min_(0)

    def squares(gradients: Tensor, labels: Tensor) -> Tensor:
        norms = quadratic(gradients, plain)
        if isinstance(covariance, Isotropic):
            return torch.stack([covariance.variance * norms, norms])
        found, counts = (each.tolist() for each in labels.unique_consecutive(return_counts=True))
        runs = zip(gradients.split(counts), found, strict=True)
        return torch.stack([torch.cat([quadratic(g, by_class[y]) for g, y in runs]), norms])

    return squares


def swept_rows(
    sweep: MlpSweep | CnnSweep,
    stds: Sequence[float],
    examples: Examples,
    loss: Loss,
    covariance: Covariance,
) -> np.ndarray:
    """Return ℓ, s and ‖∇ₓℓ‖² with shape (stds, 3, examples). Sorting by class makes it faster."""
    if isinstance(sweep, CnnSweep):
        squares: Squares = partial(squared_sizes, covariance=covariance)
        size = chunk_size(sweep.model, examples)
    else:
        by_grams = _by_grams(sweep.first_weight, covariance, examples)
        squares = by_grams or (lambda g, y: squared_sizes(sweep.by_inputs(g), y, covariance))
        size = GPU_CHUNK if examples.x.is_cuda else GRAM_CHUNK if by_grams else examples.chunk_size

    def rows(chunk: Examples) -> Tensor:
        swept = sweep(chunk.x, stds, partial(example_losses, loss, labels=chunk.y))
        return torch.stack([draw_rows(losses, squares(g, chunk.y), c) for losses, g, c in swept])

    return in_chunks(examples, rows, size)
