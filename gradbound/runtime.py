"""Devices, seeds and precision, set for one computation and put back afterwards."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.seeds import derive_seed

Value = TypeVar("Value")


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter or buffer, or the CPU if it has none."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """Unlike `state_dict`, this has the non-persistent buffers, and each tied tensor once."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def trainable_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def torch_generator(seed: int, *purpose: str | int) -> torch.Generator:
    """The generator is on the CPU, so that a seed gives the same draws on every device."""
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


def _older_switch(read: Callable[[], Value], default: Value) -> Value:
    """torch refuses to read an older switch that the caller's newer ones contradict."""
    try:
        return read()
    except RuntimeError:
        return default


@contextlib.contextmanager
def float32_arithmetic(tf32: bool, cudnn_tf32: bool = False) -> Iterator[None]:
    """Set whether a GPU may round the factors of float32 products to TF32. The CPU never does.

    `cudnn_tf32` allows it in convolutions and recurrent layers alone, which is PyTorch's default.
    torch's older and newer switches are set alike, as a model's own `cudnn.flags(...)` raises
    where they disagree.
    """
    # torch's annotations lack the newer switches.
    backends: Any = torch.backends
    on_gpu = [backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    on_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

    def switch(in_cudnn: bool, matmul: str, precisions: list[str]) -> None:
        backends.cudnn.allow_tf32 = in_cudnn
        torch.set_float32_matmul_precision(matmul)
        for operation, precision in zip(on_gpu + on_cpu, precisions, strict=True):
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision

    previous = (
        _older_switch(lambda: backends.cudnn.allow_tf32, True),
        _older_switch(torch.get_float32_matmul_precision, "highest"),
        [operation.fp32_precision for operation in on_gpu + on_cpu],
    )
    try:
        in_cudnn = tf32 or cudnn_tf32
        allowed = [in_cudnn, in_cudnn, in_cudnn, tf32, False, False, False]
        switch(in_cudnn, "high" if tf32 else "highest", ["tf32" if a else "ieee" for a in allowed])
        yield
    finally:
        switch(*previous)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn autocast and TF32 off, since label differences of 1e-2 and gradients of 1e-8 matter."""
    with (
        float32_arithmetic(tf32=False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextlib.contextmanager
def backward_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Hold this over the forward passes of a model that is differentiated in eval mode, or twice.

    cuDNN refuses both for a recurrent layer, so such a model runs without cuDNN.
    """
    enabled = torch.backends.cudnn.enabled
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    torch.backends.cudnn.enabled = enabled and not recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The caller's no_grad, autocast and seed neither count nor change."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision(), seeded(0, "library"):
        yield


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and then restore the mode that each submodule had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def to_arrays(tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    """Put `prefix` before each name. Arrays from CPU tensors share their memory."""
    return {prefix + name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, np.ndarray], prefix: str = "") -> dict[str, Tensor]:
    """Copy the arrays whose names start with `prefix` to CPU tensors, named without it."""
    return {
        name.removeprefix(prefix): torch.tensor(array)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def tensor_digest(tensor: Tensor) -> str:
    """Hash a tensor's type, its shape and every bit of its values."""
    flat = tensor.detach().to_dense().cpu().contiguous().flatten()
    hashed = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    hashed.update(flat.view(torch.uint8).numpy().data if len(flat) else b"")
    return hashed.hexdigest()
