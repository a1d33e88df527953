"""Devices, seeds and precision, set for one computation and put back afterwards."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.seeds import derive_seed


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """Unlike `state_dict`, with the non-persistent buffers, and each tied tensor once."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def torch_generator(seed: int, *purpose: str | int) -> torch.Generator:
    """Always on the CPU, so that a seed gives the same draws on every device."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


@contextlib.contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed torch's global generators, for code that takes no generator, and restore them."""
    in_use = torch.cuda.is_initialized()
    devices = list(range(torch.cuda.device_count())) if in_use else []
    with torch.random.fork_rng(devices=devices):
        derived = derive_seed(seed, *purpose)
        torch.default_generator.manual_seed(derived)
        if in_use:
            torch.cuda.manual_seed_all(derived)
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """No autocast and no TF32: label differences of 1e-2 and gradients of 1e-8 matter."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv]
    previous = [operation.fp32_precision for operation in operations]
    try:
        for operation in operations:
            operation.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for operation, precision in zip(operations, previous, strict=True):
            operation.fp32_precision = precision


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The caller's no_grad, autocast and seed neither count nor change."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision(), seeded(0, "library"):
        yield


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Restores each submodule's own mode, which may differ from the model's."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def to_arrays(tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    return {prefix + name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, np.ndarray], prefix: str = "") -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): torch.tensor(array)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
