"""One standard-normal draw of a ReLU MLP, probed at several prior variances at once.

ReLU commutes with positive scaling. With weights σZ and biases σz, layer l's activations are σ^l
times those of the net with weights Z and biases z/σ^(l−1). So the first layer is the same for
every σ, and no weight is ever scaled.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradbound.fast.mlp import widened
from gradbound.fast.switch import note

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_mask = torch.ops.aten.threshold_backward.grad_input


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Apply a dense layer. oneDNN uses AVX-512 where torch's BLAS does not."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32:
        # Its fused ReLU would turn the NaN of an overflow into 0, and hide it.
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        y = functional.linear(x, weight, bias)
    return y.relu_() if relu else y


def _packed(weight: Tensor) -> Tensor:
    """Convert the weight to oneDNN's layout, as `dense` would otherwise do on every call."""
    if _ONEDNN and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)
    return weight


def by_logits(
    outputs: Tensor, scale: float, losses_of: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses of the logits `scale`·`outputs`, and their gradients by `outputs` as g, c.

    Each row of g has size 1. From there it only grows through standard-normal weights, and cannot
    underflow.
    """
    with torch.enable_grad():
        logits = (outputs.detach().double() * scale).requires_grad_()
        losses = losses_of(logits)
        (gradient,) = torch.autograd.grad(losses.sum(), logits)
    sizes = gradient.abs().amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    return losses, (gradient / sizes[:, None]).to(outputs.dtype), sizes * scale


class MlpSweep:
    """`layers` hold the standard-normal draw. Make a new sweep after they change."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        weights, self.biases = widened([(layer.weight, layer.bias) for layer in layers])
        self.first_weight = weights[0]
        self.weights = [_packed(weight) for weight in weights]
        self.transposed = [_packed(weight.T) for weight in weights]

    def by_inputs(self, gradients: Tensor) -> Tensor:
        """Turn gradients by the first layer's outputs into gradients by the inputs."""
        return dense(gradients, self.transposed[0])

    def __call__(
        self, x: Tensor, stds: Sequence[float], losses_of: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the losses, g and c for each σ. `by_inputs(g)` times c is each example's gradient.

        `losses_of` takes float64 logits to each example's loss.
        """
        note("mlp_sweep")
        first = dense(x.flatten(1), self.weights[0], self.biases[0], len(self.weights) > 1)
        return (self._at(std, first, losses_of) for std in stds)

    def _at(
        self, std: float, first: Tensor, losses_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        depth, activations = len(self.weights), [first]
        for index in range(1, depth):
            bias = self.biases[index] / std**index
            activations.append(dense(activations[-1], self.weights[index], bias, index < depth - 1))
        losses, gradient, sizes = by_logits(activations.pop(), std**depth, losses_of)
        for transposed in reversed(self.transposed[1:]):
            gradient = dense(gradient, transposed)
            _mask(gradient, activations.pop(), 0, grad_input=gradient)
        return losses, gradient, sizes
