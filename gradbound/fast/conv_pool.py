"""The CPU kernel in conv_pool.c, as a layer. Without a C compiler, PyTorch's layers are used."""

import ctypes
import functools
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gradbound.fast.native import LANES, call, compile_kernel, on_cpu_in_float32, whole_vectors
from gradbound.fast.winograd import convolve

# "probing" wants input gradients, "penalty" differentiates them again, "training" does neither.
Use = Literal["training", "probing", "penalty"]
WINOGRAD_FROM_CHANNEL_PAIRS = 100
KNOWN_LAYERS = ("torch.nn.modules.", "torchvision.", "gradbound.models.")
GRADIENT_SLICES = 8
# The kernel keeps one padded image on each thread's stack.
MAX_IMAGE_FLOATS = 65_536


@functools.cache
def compiled_kernel(
    channels_in: int, channels_out: int, size: int, padding: int, side: int
) -> ctypes.CDLL | None:
    sizes = {"CIN": channels_in, "COUT": channels_out, "SIZE": size, "PAD": padding, "SIDE": side}
    return compile_kernel("conv_pool", **sizes, LANES=LANES)


class _Fused(torch.autograd.Function):
    """Takes and returns tensors of shape (images, height, width, channels)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, kernel: ctypes.CDLL, side: int
    ) -> Tensor:
        x = x.contiguous()
        y = x.new_empty(len(x), side, side, len(weight))
        winners = torch.empty_like(y, dtype=torch.uint8)
        packed = whole_vectors(weight.permute(2, 3, 1, 0), LANES)
        call(kernel.forward, len(x), x, packed, whole_vectors(bias, LANES), y, winners)
        ctx.save_for_backward(x, weight, winners)
        ctx.kernel = kernel
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, winners = ctx.saved_tensors
        dx = dweight = dbias = None
        if ctx.needs_input_grad[0]:
            dx = _InputGradient.apply(dy, weight, winners, ctx.kernel, x.shape)
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            dweight, dbias = _weight_gradient(ctx.kernel, x, dy, weight, winners)
        return dx, dweight, dbias, None, None


def _rows(weight: Tensor) -> Tensor:
    return whole_vectors(weight.permute(0, 2, 3, 1).flatten(2), LANES)


@once_differentiable
def _weight_gradient(
    kernel: ctypes.CDLL, x: Tensor, dy: Tensor, weight: Tensor, winners: Tensor
) -> tuple[Tensor, Tensor]:
    channels_out, channels_in, size = weight.shape[:3]
    drows = x.new_zeros(GRADIENT_SLICES, *_rows(weight).shape)
    dbias = x.new_zeros(GRADIENT_SLICES, channels_out)
    call(kernel.weight_gradient, len(x), GRADIENT_SLICES, x, dy.contiguous(), winners, drows, dbias)
    dweight = drows.sum(0)[..., : size * channels_in].unflatten(2, (size, channels_in))
    return dweight.permute(0, 3, 1, 2), dbias.sum(0)


class _InputGradient(torch.autograd.Function):
    """Once the winners are known, the input gradient is bilinear in dy and the weight."""

    @staticmethod
    def forward(
        ctx: Any,
        dy: Tensor,
        weight: Tensor,
        winners: Tensor,
        kernel: ctypes.CDLL,
        shape: torch.Size,
    ) -> Tensor:
        dy, dx = dy.contiguous(), dy.new_empty(shape)
        call(kernel.input_gradient, len(dx), _rows(weight), dy, winners, dx)
        ctx.save_for_backward(dy, weight, winners)
        ctx.kernel = kernel
        return dx

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        dy, weight, winners = ctx.saved_tensors
        ddx, ddy = ddx.contiguous(), torch.empty_like(dy)
        call(ctx.kernel.at_winners, len(ddx), ddx, _rows(weight), winners, ddy)
        return ddy, _weight_gradient(ctx.kernel, ddx, dy, weight, winners)[0], None, None, None


def conv_relu_pool(
    x: Tensor, weight: Tensor, bias: Tensor, padding: int, use: Use = "probing"
) -> Tensor:
    """A square convolution, ReLU and 2×2 max-pooling."""
    if use != "penalty" and weight.shape[:2].numel() >= WINOGRAD_FROM_CHANNEL_PAIRS:
        y = convolve(x, weight, bias, 1, padding, pool=True, exact_ties=use == "probing")
        if y is not None:
            return y
    side, size = x.shape[-1], weight.shape[-1]
    pooled_side = (side + 2 * padding - size + 1) // 2
    fits = (
        on_cpu_in_float32(x, weight, bias)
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

    def __init__(self, conv: nn.Conv2d, use: Use = "probing") -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias, self.padding = conv.weight, conv.bias, int(conv.padding[0])
        self.use = use

    def forward(self, x: Tensor) -> Tensor:
        return conv_relu_pool(x, self.weight, self.bias, self.padding, self.use)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module computes just what `kind` does: no subclass, hook or patched method."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooked and "forward" not in vars(module)


def has_only_library_code(model: nn.Module) -> bool:
    """Whether every module is a plain one of torch, torchvision or the built-in nets."""
    return all(
        type(module).__module__.startswith(KNOWN_LAYERS) and is_plain(module, type(module))
        for module in model.modules()
    )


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


def fuse(model: nn.Module, use: Use = "probing") -> nn.Module:
    """The same function with the same parameters and their names, its blocks fused."""
    if not is_plain(model, nn.Sequential):
        return model
    names, layers = list(model._modules), list(model._modules.values())
    fused = nn.Sequential()
    position = 0
    while position < len(layers):
        layer: Any = layers[position]
        is_block = _is_block(layers[position : position + 3])
        fused.add_module(names[position], ConvReluPool(layer, use) if is_block else layer)
        position += 3 if is_block else 1
    fused.training = model.training
    return fused
