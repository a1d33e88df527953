"""Each example's loss and input gradient, for any model, by autograd."""

import contextlib
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.bounds.draws import Draw
from gradbound.errors import ModelError
from gradbound.fast.accelerate import accelerate
from gradbound.fast.conv_pool import fuse
from gradbound.measure.covariance import Covariance
from gradbound.measure.examples import Examples
from gradbound.measure.inspection import private_copy
from gradbound.measure.losses import LOSSES, Loss

log = logging.getLogger(__name__)

WIDE_CHANNELS = 128
CHUNK_FLOATS = 9_000_000


def example_losses(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    # The user's own loss may hold float32 tensors, so only ours are taken in float64.
    losses = loss(logits.double() if loss in LOSSES.values() else logits, labels)
    if not isinstance(losses, Tensor) or losses.shape != labels.shape:
        raise ModelError('The loss must return one number per example (reduction="none").')
    return losses


def reduce_gradients(
    losses: Tensor, gradients: Tensor, labels: Tensor, covariance: Covariance, scale: float = 1.0
) -> Tensor:
    """Rows ℓ, s and ‖∇ₓℓ‖² in float64, where the true gradient is `scale` times the one given."""
    gradients = gradients.flatten(1)
    # Squares of gradients as small as 1e-30 or as large as 1e30 would leave float32's range.
    size = gradients.abs().amax(1, keepdim=True).clamp_min(torch.finfo(gradients.dtype).tiny)
    unit = gradients / size
    squares = torch.stack([covariance.quadratic(unit, labels), unit.norm(dim=1).square()])
    return torch.cat([losses.detach().double()[None], squares * (scale * size.double().T) ** 2])


def in_chunks(
    examples: Examples, measure: Callable[[Examples], Tensor], size: int | None = None
) -> np.ndarray:
    """Joins the chunks' results along the last axis. Out of memory, the chunk is halved."""
    size = size or examples.chunk_size
    while True:
        try:
            return torch.cat([measure(chunk) for chunk in examples.chunks(size)], -1).cpu().numpy()
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size //= 2
            log.info("Out of memory; trying %d examples at a time.", size)


def _measure_chunk(
    network: nn.Module, chunk: Examples, loss: Loss, covariance: Covariance | None
) -> Tensor:
    if covariance is None:
        with torch.no_grad():
            return example_losses(loss, network(chunk.x.clone()), chunk.y).double()[None]
    # cuDNN refuses the backward pass of a recurrent layer in eval mode.
    recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not recurrent
    try:
        with torch.enable_grad():
            x = chunk.x.detach().requires_grad_()
            losses = example_losses(loss, network(x.clone()), chunk.y)
            if not losses.requires_grad:
                raise ModelError(
                    "The loss has no gradient by the input: the model or the loss detaches it, "
                    "runs under no_grad, or is piecewise constant like the 0-1 loss."
                )
            # Examples are independent, so the gradient of the sum holds each one's own gradient.
            (gradients,) = torch.autograd.grad(losses.sum(), x, materialize_grads=True)
    finally:
        torch.backends.cudnn.enabled = enabled
    return reduce_gradients(losses, gradients, chunk.y, covariance)


@torch.no_grad()
def _chunk_size(model: nn.Module, examples: Examples) -> int:
    """A wide convolutional net's activations are far larger than its inputs."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if examples.x.is_cuda or all(conv.out_channels < WIDE_CHANNELS for conv in convolutions):
        return examples.chunk_size
    floats = [1]
    with contextlib.ExitStack() as hooks:
        for conv in convolutions:
            hook = conv.register_forward_pre_hook(lambda _, x: floats.extend(map(torch.numel, x)))
            hooks.enter_context(hook)
        model(examples.x[:2].clone())
    return min(examples.chunk_size, max(16, 2 * CHUNK_FLOATS // max(floats)))


def measure_draw(
    model: nn.Module, examples: Examples, loss: Loss, covariance: Covariance | None
) -> Draw:
    """At the model's weights, in its present mode. Without a covariance, the losses only."""
    network = accelerate(model, len(examples)) if covariance is None else fuse(model)
    size = _chunk_size(model, examples)
    rows = in_chunks(examples, lambda chunk: _measure_chunk(network, chunk, loss, covariance), size)
    if not np.isfinite(rows).all() and examples.x.dtype != torch.float64:
        precise = private_copy(model).double()
        rows = in_chunks(examples, lambda c: _measure_chunk(precise, c.double(), loss, covariance))
    return checked_draw(rows)


def checked_draw(rows: np.ndarray) -> Draw:
    draw = Draw(*rows)
    if not all(values is None or np.isfinite(values).all() for values in (draw.loss, draw.s)):
        raise ModelError("Some losses or gradients are NaN or infinite, in float64 too.")
    if draw.loss.min() < 0:
        raise ModelError(f"The bounds need a loss of at least 0, but one is {draw.loss.min():.3g}.")
    return draw
