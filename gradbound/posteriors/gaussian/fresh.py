"""An initialisation that depends on the architecture and the seed, and on nothing else.

`reset_parameters()` would not do: it leaves bare parameters and attention's input projection as
they were trained.
"""

import fnmatch
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.errors import ModelError
from gradbound.measure.layers import running_normalisations
from gradbound.seeds import numpy_generator

SCALE_NAMES = ("weight", "scale", "gamma", "gain", "weight_g")
VECTOR_STD = 0.1


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def natural_std(model: nn.Module, name: str) -> float:
    """1/√fan-in for a layer's weight and bias: the unit in which prior scales are given."""
    owner, parameter = _owner(model, name), model.get_parameter(name)
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return 1.0
    weight = parameter if parameter.dim() > 1 else getattr(owner, "weight", None)
    if isinstance(weight, Tensor) and weight.dim() > 1:
        return 1 / math.sqrt(weight[0].numel())
    return VECTOR_STD


def _is_scale(model: nn.Module, name: str) -> bool:
    named_so = name.rpartition(".")[2] in SCALE_NAMES
    layer_norm = isinstance(_owner(model, name), nn.LayerNorm | nn.RMSNorm)
    return named_so and (layer_norm or model.get_parameter(name).dim() <= 1)


def _holds_state(value: Any, seen: set[int]) -> bool:
    """Whether an array or a layer outside `seen` can be reached, as in a fitted scaler."""
    if id(value) in seen or isinstance(value, type | ModuleType | logging.Logger):
        return False
    if isinstance(value, Tensor | np.ndarray | nn.Module):
        return True
    seen.add(id(value))
    if isinstance(value, dict | list | tuple | set):
        inside = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    else:
        inside = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        inside += getattr(value, "__dict__", {}).values()
    return any(_holds_state(item, seen) for item in inside)


def _unexplained_state(model: nn.Module) -> Iterator[str]:
    """Everything that could hold what was learnt from data and that no KL would pay for."""
    statistics = {id(b) for layer in running_normalisations(model) for b in layer.buffers()}
    yield from (name for name, b in model.named_buffers() if id(b) not in statistics)
    yield from (name for name, p in model.named_parameters() if not p.requires_grad)
    registered = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if _holds_state(value, set(registered)):
                yield f"{prefix}.{name}".lstrip(".")


def is_declared(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, p) or name.startswith(f"{p}.") for p in patterns)


@torch.no_grad()
def reinitialise(model: nn.Module, centre: str, independent: Sequence[str], seed: int) -> None:
    """Overwrite all state but what the user declares `independent` of the data."""
    undeclared = [name for name in _unexplained_state(model) if not is_declared(name, independent)]
    if undeclared:
        raise ModelError(
            f"The model holds frozen parameters, buffers or tensors that may have been learnt "
            f"from the data: {', '.join(undeclared[:8])}. If they never saw it (a positional "
            f"encoding, a backbone trained elsewhere), say so: independent={undeclared[:2]!r}. "
            "Otherwise make them trainable parameters."
        )
    statistics = {id(layer) for layer in running_normalisations(model)}
    for name, buffer in model.named_buffers():
        if id(_owner(model, name)) in statistics and not is_declared(name, independent):
            buffer.fill_(name.endswith("running_var"))
    for name, parameter in model.named_parameters():
        if is_declared(name, independent):
            continue
        parameter.fill_(_is_scale(model, name))
        if centre == "initialisation" and parameter.dim() > 1 and not _is_scale(model, name):
            noise = numpy_generator(seed, "fresh", name).standard_normal(parameter.shape)
            parameter.copy_(torch.from_numpy(noise * natural_std(model, name)))
