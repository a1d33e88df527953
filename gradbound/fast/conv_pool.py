"""The CPU kernel in conv_pool.c, as a layer. Without a C compiler, PyTorch's layers are used."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

log = logging.getLogger(__name__)

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
GRADIENT_SLICES = 8
# The kernel keeps one padded image on each thread's stack.
MAX_IMAGE_FLOATS = 65_536


@functools.cache
def compiled_kernel(
    channels_in: int, channels_out: int, size: int, padding: int, side: int
) -> ctypes.CDLL | None:
    """Compile for this processor. Nothing is kept on disk, as a cluster's nodes may differ."""
    sizes = {
        "CIN": channels_in,
        "COUT": channels_out,
        "SIZE": size,
        "PAD": padding,
        "SIDE": side,
        "LANES": LANES,
    }
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "conv_pool.so")
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"),
            *(f"-D{name}={value}" for name, value in sizes.items()),
            *(str(Path(__file__).with_suffix(".c")), "-o", library),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError) as error:
            log.debug("The fused convolution is not available: %s", error)
            return None


def _call(function: Any, *arguments: int | Tensor) -> None:
    function(*(a if isinstance(a, int) else ctypes.c_void_p(a.data_ptr()) for a in arguments))


def _whole_vectors(values: Tensor) -> Tensor:
    return functional.pad(values, (0, -values.shape[-1] % LANES)).contiguous()


class _Fused(torch.autograd.Function):
    """Takes and returns tensors of shape (images, height, width, channels)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, kernel: ctypes.CDLL, side: int
    ) -> Tensor:
        x = x.contiguous()
        y = x.new_empty(len(x), side, side, len(weight))
        winners = torch.empty_like(y, dtype=torch.uint8)
        packed = _whole_vectors(weight.permute(2, 3, 1, 0))
        _call(kernel.forward, len(x), x, packed, _whole_vectors(bias), y, winners)
        ctx.save_for_backward(x, weight, winners)
        ctx.kernel = kernel
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, winners = ctx.saved_tensors
        dy = dy.contiguous()
        channels_out, channels_in, size = weight.shape[:3]
        rows = _whole_vectors(weight.permute(0, 2, 3, 1).flatten(2))
        dx = dweight = dbias = None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(x)
            _call(ctx.kernel.input_gradient, len(x), rows, dy, winners, dx)
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            drows = x.new_zeros(GRADIENT_SLICES, *rows.shape)
            dbias = x.new_zeros(GRADIENT_SLICES, channels_out)
            _call(ctx.kernel.weight_gradient, len(x), GRADIENT_SLICES, x, dy, winners, drows, dbias)
            dweight = drows.sum(0)[..., : size * channels_in].unflatten(2, (size, channels_in))
            dweight, dbias = dweight.permute(0, 3, 1, 2), dbias.sum(0)
        return dx, dweight, dbias, None, None


def conv_relu_pool(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """A square convolution, ReLU and 2×2 max-pooling. Differentiable once."""
    side, size = x.shape[-1], weight.shape[-1]
    pooled_side = (side + 2 * padding - size + 1) // 2
    fits = (
        all(t.device.type == "cpu" and t.dtype == torch.float32 for t in (x, weight, bias))
        and x.shape[1:] == (weight.shape[1], side, side)
        and pooled_side > 0
        and (side + 2 * padding) ** 2 * x.shape[1] <= MAX_IMAGE_FLOATS
    )
    kernel = compiled_kernel(weight.shape[1], len(weight), size, padding, side) if fits else None
    if kernel is None:
        return functional.max_pool2d(functional.conv2d(x, weight, bias, padding=padding), 2).relu()
    return _Fused.apply(x.permute(0, 2, 3, 1), weight, bias, kernel, pooled_side).permute(
        0, 3, 1, 2
    )


class ConvReluPool(nn.Module):
    """Stands in for three layers, and shares the convolution's parameters."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias, self.padding = conv.weight, conv.bias, int(conv.padding[0])

    def forward(self, x: Tensor) -> Tensor:
        return conv_relu_pool(x, self.weight, self.bias, self.padding)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module computes just what `kind` does: no subclass, hook or patched method."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooked and "forward" not in vars(module)


def _is_block(layers: list[Any]) -> bool:
    kinds = (nn.Conv2d, nn.ReLU, nn.MaxPool2d)
    if len(layers) < 3 or not all(map(is_plain, layers, kinds)):
        return False
    conv, _, pool = layers
    return (
        not isinstance(conv.padding, str)
        and len(set(conv.kernel_size)) == len(set(conv.padding)) == 1
        and conv.stride == (1, 1)
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and conv.bias is not None
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (2, 2, 0, 1)
        and not (pool.ceil_mode or pool.return_indices)
    )


def fuse(model: nn.Module) -> nn.Module:
    """The same function with the same parameters and their names, its blocks fused."""
    if not is_plain(model, nn.Sequential):
        return model
    names, layers = list(model._modules), list(model._modules.values())
    fused = nn.Sequential()
    position = 0
    while position < len(layers):
        layer: Any = layers[position]
        is_block = _is_block(layers[position : position + 3])
        fused.add_module(names[position], ConvReluPool(layer) if is_block else layer)
        position += 3 if is_block else 1
    fused.training = model.training
    return fused
