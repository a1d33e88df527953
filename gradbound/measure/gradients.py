"""Each example's loss and input gradient, for any model, by autograd."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.adapt.copying import private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.losses import LOSSES, Loss
from gradbound.bounds.draws import Draw
from gradbound.errors import ModelError
from gradbound.fast import prepare
from gradbound.measure.chunks import chunk_size, in_chunks
from gradbound.measure.covariance import Covariance
from gradbound.measure.ties import keeping_ties
from gradbound.runtime import backward_in_eval_mode

# Below this norm, a gradient's smaller entries underflow.
LEAST_FLOAT32_GRADIENT = 1e-30


def example_losses(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    """Return one loss for each example, or refuse a function that gives anything else."""
    # The user's own loss may hold float32 tensors, so only ours are taken in float64.
    losses = loss(logits.double() if loss in LOSSES.values() else logits, labels)
    if not isinstance(losses, Tensor) or losses.shape != labels.shape:
        raise ModelError('The loss must return one number per example (reduction="none").')
    return losses


def squared_sizes(gradients: Tensor, labels: Tensor, covariance: Covariance) -> Tensor:
    """Return the rows s and ‖∇ₓℓ‖², from one flat gradient for each example."""
    return torch.stack([covariance.quadratic(gradients, labels), gradients.norm(dim=1).square()])


def draw_rows(losses: Tensor, squares: Tensor, scales: Tensor) -> Tensor:
    """Return the rows ℓ, s and ‖∇ₓℓ‖². `squares` are of the gradients divided by `scales`."""
    return torch.cat([losses.detach().double()[None], squares * scales.double() ** 2])


def _measure_chunk(
    network: nn.Module, chunk: Examples, loss: Loss, covariances: Sequence[Covariance]
) -> Tensor:
    if not covariances:
        with torch.no_grad():
            return example_losses(loss, network(chunk.x.clone()), chunk.y).double()[None, None]
    with torch.enable_grad(), backward_in_eval_mode(network):
        x = chunk.x.detach().requires_grad_()
        with keeping_ties(network, chunk.x):
            logits = network(x.clone())
        losses = example_losses(loss, logits, chunk.y)
        if not losses.requires_grad:
            raise ModelError(
                "The loss has no gradient by the input: the model or the loss detaches it, "
                "runs under no_grad, or is piecewise constant like the 0-1 loss."
            )
        # Examples are independent, so the gradient of the sum holds each one's own gradient.
        (gradients,) = torch.autograd.grad(losses.sum(), x, materialize_grads=True)
    gradients = gradients.flatten(1)
    # Squares of gradients as small as 1e-30 or as large as 1e30 would leave float32's range.
    sizes = gradients.abs().amax(1).clamp_min(torch.finfo(gradients.dtype).tiny)
    unit = gradients / sizes[:, None]
    squares = (squared_sizes(unit, chunk.y, covariance) for covariance in covariances)
    return torch.stack([draw_rows(losses, each, sizes) for each in squares])


def measure_under(
    model: nn.Module, examples: Examples, loss: Loss, covariances: Sequence[Covariance]
) -> list[Draw]:
    """Measure with each covariance in one pass. With none, the one result has the losses only."""
    network = prepare(model, "probing" if covariances else "losses", len(examples))
    size = chunk_size(model, examples)
    found = in_chunks(examples, lambda c: _measure_chunk(network, c, loss, covariances), size)
    overflows = not np.isfinite(found).all()
    vanishes = bool(covariances) and found[0, 2].max() < LEAST_FLOAT32_GRADIENT**2
    if (overflows or vanishes) and examples.x.dtype != torch.float64:
        precise = private_copy(model).double()
        # Gradients may really be zero, so a model that cannot run in float64 keeps those.
        with contextlib.nullcontext() if overflows else contextlib.suppress(RuntimeError):
            found = in_chunks(
                examples, lambda c: _measure_chunk(precise, c.double(), loss, covariances), size
            )
    return [checked_draw(rows) for rows in found]


def measure_draw(
    model: nn.Module, examples: Examples, loss: Loss, covariance: Covariance | None
) -> Draw:
    """Measure the model as it is. Without a covariance, only the losses are measured."""
    return measure_under(model, examples, loss, [covariance] if covariance else [])[0]


def checked_draw(rows: np.ndarray) -> Draw:
    """Turn the rows of `draw_rows` into a draw, if they are finite and no loss is negative."""
    draw = Draw(*rows)
    if not all(values is None or np.isfinite(values).all() for values in (draw.loss, draw.s)):
        raise ModelError("Some losses or gradients are NaN or infinite, in float64 too.")
    if draw.loss.min() < 0:
        raise ModelError(f"The bounds need a loss of at least 0, but one is {draw.loss.min():.3g}.")
    return draw
