"""PyTorch as an expert would write it: resident data, channels-last, fused SGD, compiled."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmark.usual import BATCH_SIZE
from gradbound.data.split import Split

# The protocol fixes the batch for training. A probe may take any.
PROBE_BATCHES = (128, 1024, 4096)
Pass = Callable[[], object]


def _training(
    network: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, y: Tensor, reduced: bool
) -> Pass:
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9, fused=True)

    def epoch() -> None:
        for rows in torch.randperm(len(y), device=y.device).split(BATCH_SIZE):
            optimiser.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16, enabled=reduced):
                logits = network(x.index_select(0, rows))
            functional.cross_entropy(logits.float(), y[rows]).backward()
            optimiser.step()

    return epoch


def _probing(
    network: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, y: Tensor, size: int
) -> Pass:
    model.eval().requires_grad_(False)

    def draw() -> Tensor:
        for parameter in model.parameters():
            parameter.normal_(std=math.sqrt(0.01))
        totals = torch.zeros(2, device=x.device)
        for inputs, labels in zip(x.split(size), y.split(size), strict=True):
            inputs = inputs.detach().requires_grad_()
            loss = functional.cross_entropy(network(inputs), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, inputs)
            totals += torch.stack([loss.detach(), gradient.square().sum()])
        return totals

    return draw


def passes(
    model: nn.Module, split: Split, trains: bool, device: str, precision: str
) -> dict[str, Pass]:
    """Each way to do an epoch or a draw, by name. The first call of a compiled one compiles it."""
    x = torch.tensor(split.floats(), device=device).contiguous(memory_format=torch.channels_last)
    y, found = torch.tensor(split.y, device=device), {}
    torch.compiler.reset()
    for mode in ("eager", "compiled"):
        own = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network = torch.compile(own, dynamic=False) if mode == "compiled" else own
        if trains:
            found[mode] = _training(network, own, x, y, precision == "bfloat16")
        else:
            for size in (size for size in PROBE_BATCHES if size <= max(len(y), BATCH_SIZE)):
                found[f"{mode}, batch {size}"] = _probing(network, own, x, y, size)
    return found
