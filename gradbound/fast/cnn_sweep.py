"""One standard-normal draw of a ReLU CNN, probed at several prior variances at once.

Pooling commutes with positive scaling as ReLU does, so this scales as mlp_sweep.py describes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from gradbound.fast.fusion import fuse
from gradbound.fast.mlp_sweep import by_logits
from gradbound.fast.plain import is_plain
from gradbound.fast.switch import note

WEIGHTED = (nn.Conv2d, nn.Linear)
COMMUTING = (nn.ReLU, nn.MaxPool2d, nn.AvgPool2d, nn.ZeroPad2d, nn.Flatten)


def is_relu_cnn(model: nn.Module) -> bool:
    """Tell whether this is a chain of such layers on a CPU, each with its own weight and bias."""
    layers = list(model) if type(model) is nn.Sequential else []
    parameters = list(model.parameters())
    return (
        is_plain(model, nn.Sequential)
        and all(any(is_plain(layer, kind) for kind in WEIGHTED + COMMUTING) for layer in layers)
        and any(isinstance(layer, nn.Conv2d) for layer in layers)
        and len(parameters) == 2 * sum(isinstance(layer, WEIGHTED) for layer in layers)
        and all(parameter.is_cpu for parameter in parameters)
    )


class CnnSweep:
    """`model` holds the standard-normal draw."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        layers: list[Any] = list(fuse(model, "inputs")._modules.values())
        weighted = [place for place, layer in enumerate(layers) if hasattr(layer, "bias")]
        second = [*weighted, len(layers)][1]
        self.first, self.rest = nn.Sequential(*layers[:second]), nn.Sequential(*layers[second:])
        self.biases = {f"{place - second}.bias": layers[place].bias for place in weighted[1:]}

    def __call__(
        self, x: Tensor, stds: Sequence[float], losses_of: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the losses, g and c for each σ. g times c is each example's flat gradient."""
        note("cnn_sweep")
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            first = self.first(x.clone())
        for std in stds:
            named = enumerate(self.biases.items(), 1)
            biases = {name: bias / std**index for index, (name, bias) in named}
            with torch.enable_grad():
                outputs = functional_call(self.rest, biases, (first,))
            losses, gradient, sizes = by_logits(outputs, std ** (len(biases) + 1), losses_of)
            (gradient,) = torch.autograd.grad(outputs, x, gradient, retain_graph=True)
            yield losses, gradient.flatten(1), sizes
