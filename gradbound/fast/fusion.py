"""Fusing each convolution, ReLU and pooling of an nn.Sequential into one layer."""

from collections.abc import Sequence
from typing import Literal, cast

from torch import Tensor, nn
from torch.nn import functional

from gradbound.fast.conv_pool import conv_relu_pool
from gradbound.fast.plain import has_only_library_code, hide_the_layout, is_plain
from gradbound.fast.winograd import convolve

# What the fused net is differentiated by. "twice" is by the inputs, and then by the weights.
Derivative = Literal["weights", "inputs", "twice"]
WINOGRAD_FROM_CHANNEL_PAIRS = 100
# Winograd's gradient by the inputs takes a whole vector for each pixel, however few its channels.
WINOGRAD_PROBES_FROM_CHANNELS = 8


def _row_major(x: Tensor) -> Tensor:
    """Make the tensor contiguous, and also the gradient that flows back through it."""
    return x.reshape(-1).view(x.shape)


class ConvReluPool(nn.Module):
    """This replaces three layers, and shares the convolution's parameters.

    The kernels work channels-last. `restores` says whether the input's gradient, and whether the
    output, go back to PyTorch's usual layout.
    """

    def __init__(
        self, conv: nn.Conv2d, derivative: Derivative, restores: tuple[bool, bool]
    ) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias, self.padding = conv.weight, conv.bias, int(conv.padding[0])
        self.derivative, self.restores = derivative, restores

    def forward(self, x: Tensor) -> Tensor:
        """Try Winograd's kernel, then the direct one, and then PyTorch's layers."""
        x, y = _row_major(x) if self.restores[0] else x, None
        probes = self.derivative == "inputs"
        wide = self.weight.shape[:2].numel() >= WINOGRAD_FROM_CHANNEL_PAIRS
        few_inputs = probes and self.weight.shape[1] < WINOGRAD_PROBES_FROM_CHANNELS
        if wide and not few_inputs and self.derivative != "twice":
            y = convolve(x, self.weight, self.bias, 1, self.padding, pool=True, exact_ties=probes)
        if y is None:
            y = conv_relu_pool(x, self.weight, self.bias, self.padding)
        if y is None:
            y = functional.conv2d(x, self.weight, self.bias, padding=self.padding)
            return functional.max_pool2d(y, 2).relu()
        return _row_major(y) if self.restores[1] else y


def _starts_a_block(layers: Sequence[nn.Module]) -> bool:
    kinds = (nn.Conv2d, nn.ReLU, nn.MaxPool2d)
    if len(layers) < 3 or not all(map(is_plain, layers, kinds)):
        return False
    conv, pool = cast(nn.Conv2d, layers[0]), cast(nn.MaxPool2d, layers[2])
    return (
        not isinstance(conv.padding, str)
        and len(set(conv.kernel_size)) == len(set(conv.padding)) == 1
        and conv.stride == (1, 1)
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and conv.bias is not None
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (2, 2, 0, 1)
        and not (pool.ceil_mode or pool.return_indices)
    )


def _restores(layers: Sequence[nn.Module], start: int) -> tuple[bool, bool]:
    before, after = layers[:start], layers[start + 3 :]
    # PyTorch's own convolution is channels-last too, if the user has made its weight so.
    if not cast(nn.Conv2d, layers[start]).weight.is_contiguous():
        return False, False
    return not has_only_library_code(*before), not hide_the_layout(*after)


def fuse(model: nn.Module, derivative: Derivative, any_layout: bool = False) -> nn.Module:
    """Fuse the blocks, and keep the function, the parameters and their names.

    `any_layout` is for a part of a net in which nothing minds channels-last tensors.
    """
    if not is_plain(model, nn.Sequential):
        return model
    names, layers = list(model._modules), list(cast(nn.Sequential, model))
    fused, position = nn.Sequential(), 0
    while position < len(layers):
        layer, is_block = layers[position], _starts_a_block(layers[position:])
        if is_block:
            restores = (False, False) if any_layout else _restores(layers, position)
            layer = ConvReluPool(cast(nn.Conv2d, layer), derivative, restores)
        fused.add_module(names[position], layer)
        position += 3 if is_block else 1
    fused.training = model.training
    return fused
