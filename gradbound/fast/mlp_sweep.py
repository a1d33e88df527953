"""One standard-normal draw of a ReLU MLP, probed at several prior variances at once.

ReLU commutes with positive scaling. With weights σZ and biases σz, layer l's activations are σ^l
times those of the net with weights Z and biases z/σ^(l−1). So the first layer is the same for
every σ, and no weight is ever scaled.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradbound.fast.plain import is_plain
from gradbound.fast.switch import note

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def mlp_layers(model: nn.Module) -> list[nn.Linear] | None:
    """The dense layers, if the model is exactly Flatten, Linear, (ReLU, Linear)*, untied."""
    if not is_plain(model, nn.Sequential):
        return None
    assert isinstance(model, nn.Sequential)
    layers = list(model)
    kinds = [nn.Flatten, nn.Linear, *[nn.ReLU, nn.Linear] * (len(layers) // 2 - 1)]
    if len(layers) != len(kinds) or not all(map(is_plain, layers, kinds)):
        return None
    linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
    flattens_all = (layers[0].start_dim, layers[0].end_dim) == (1, -1)
    return linears if flattens_all and len(list(model.parameters())) == 2 * len(linears) else None


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """A dense layer. oneDNN fuses the ReLU, and uses AVX-512 where torch's BLAS does not."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(
            x, weight, bias, "relu" if relu else "none", [], ""
        )
    y = functional.linear(x, weight, bias)
    return y.relu_() if relu else y


def _packed(weight: Tensor) -> Tensor:
    """In oneDNN's own layout, to which `dense` would otherwise convert it on every call."""
    if _ONEDNN and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)
    return weight


class MlpSweep:
    """`layers` hold the standard-normal draw. Make a new sweep after they change."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self.weights = [_packed(layer.weight.detach()) for layer in layers]
        self.transposed = [_packed(layer.weight.detach().T) for layer in layers]
        self.biases = [layer.bias.detach() for layer in layers]

    def __call__(
        self, x: Tensor, stds: Sequence[float], losses_of: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """For each σ: the losses, g and c, where c·g are the gradients by the inputs.

        `losses_of` takes float64 logits to each example's loss.
        """
        note("mlp_sweep")
        first = dense(x.flatten(1), self.weights[0], self.biases[0], len(self.weights) > 1)
        return (self._at(std, first, losses_of) for std in stds)

    def _at(
        self, std: float, first: Tensor, losses_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, float]:
        depth, activations = len(self.weights), [first]
        for index in range(1, depth):
            bias = self.biases[index] / std**index
            activations.append(dense(activations[-1], self.weights[index], bias, index < depth - 1))
        with torch.enable_grad():
            logits = (activations.pop().double() * std**depth).requires_grad_()
            losses = losses_of(logits)
            (gradient,) = torch.autograd.grad(losses.sum(), logits)
        gradient = dense(gradient.to(first.dtype), self.transposed[-1])
        for transposed in reversed(self.transposed[:-1]):
            gradient = torch.ops.aten.threshold_backward(gradient, activations.pop(), 0)
            gradient = dense(gradient, transposed)
        return losses, gradient, std**depth
