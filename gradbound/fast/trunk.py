"""A ResNet's stem and blocks, with each BatchNorm, residual and ReLU done inside a convolution.

A narrow net is bound by memory, not by arithmetic. So a convolution takes its output's moments as
it writes, and the next one normalises as it reads, which halves the passes over the activations.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradbound.fast.batchnorm import normalise
from gradbound.fast.native import on_cpu_in_float32
from gradbound.fast.plain import is_plain
from gradbound.fast.winograd import activating_convolution
from gradbound.models.resnet import Block, Projection


def _normalised(norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    if isinstance(norm, nn.BatchNorm2d):
        return normalise(norm, x, residual, relu)
    y = x if residual is None else x + residual
    return y.relu() if relu else y


@dataclass(frozen=True)
class _Pending:
    """This is relu(norm(x) + residual), not yet computed. Without a `norm` it is x itself."""

    x: Tensor
    norm: Any = None
    moments: Tensor | None = None
    residual: Tensor | None = None

    def computed(self) -> Tensor:
        if self.norm is None:
            return self.x
        return _normalised(self.norm, self.x, self.residual, relu=True)

    def affine(self) -> Tensor | None:
        """Stack the norm's centre, scale and shift, and update its running statistics."""
        norm, channels = self.norm, self.x.shape[1]
        if norm is None:
            return None
        if isinstance(norm, nn.Identity):
            return self.x.new_tensor([[0.0], [1.0], [0.0]]).repeat(1, channels)
        mean, variance = norm.running_mean, norm.running_var
        if norm.training:
            count, moments = self.x.numel() // channels, self.moments
            if moments is None:
                moments = torch.stack(torch.var_mean(self.x, (0, 2, 3), correction=0)[::-1])
            with torch.no_grad():
                mean.lerp_(moments[0], norm.momentum)
                variance.lerp_(moments[1] * (count / (count - 1)), norm.momentum)
                norm.num_batches_tracked += 1
            mean, variance = moments
        return torch.stack([mean, norm.weight * (variance + norm.eps).rsqrt(), norm.bias])

    def convolved(
        self, conv: Any, norm: nn.Module, keep: bool, exact_ties: bool
    ) -> tuple["_Pending", Tensor | None]:
        """Apply `conv`, and leave `norm` pending. With `keep`, also return a shortcut's input."""
        stride = conv.stride[0]
        fused = activating_convolution(self.x, conv.weight, stride, exact_ties)
        # A single value has no variance, which PyTorch's own layer reports.
        if fused is None or self.x[:, 0].numel() == 1:
            x = self.computed()
            kept = x[:, :, ::stride, ::stride] if keep else None
            return _Pending(conv(x).to(x.dtype), norm), kept
        needs_moments = isinstance(norm, nn.BatchNorm2d) and norm.training
        y, moments, kept = fused(self.affine(), self.residual, (needs_moments, keep))
        return _Pending(y, norm, moments), kept


def _shortcut(layers: Any, kept: Tensor | None) -> Tensor | None:
    """`kept` has only the pixels that a projection's stride would take."""
    if kept is None or isinstance(layers, nn.Identity):
        return kept
    return _normalised(layers[1], functional.conv2d(kept, layers[0].weight).to(kept.dtype))


class Trunk(nn.Module):
    """This runs a convolution, its norm and ReLU, and the `Block`s that follow them."""

    def __init__(self, layers: list[nn.Module], exact_ties: bool) -> None:
        super().__init__()
        self.exact_ties = exact_ties
        self.stem, self.blocks = nn.ModuleList(layers[:2]), nn.ModuleList(layers[3:])

    def forward(self, x: Tensor) -> Tensor:
        block: Any
        convolved = partial(_Pending.convolved, exact_ties=self.exact_ties)
        pending, _ = convolved(_Pending(x), self.stem[0], self.stem[1], keep=False)
        for block in self.blocks:
            first, first_norm, _, second, second_norm = block.body
            pending, kept = convolved(pending, first, first_norm, keep=block.shortcut is not None)
            pending, _ = convolved(pending, second, second_norm, keep=False)
            pending = replace(pending, residual=_shortcut(block.shortcut, kept))
        return pending.computed()


def _is_norm(layer: Any, channels: int) -> bool:
    return is_plain(layer, nn.Identity) or (
        is_plain(layer, nn.BatchNorm2d)
        and layer.num_features == channels
        and layer.momentum is not None
        and all(t is not None for t in (layer.weight, layer.bias, layer.running_mean))
        and on_cpu_in_float32(*layer.parameters(), layer.running_mean, layer.running_var)
    )


def _is_unit(conv: Any, norm: Any, strides: tuple[int, ...] = (1,)) -> bool:
    return (
        is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode, conv.bias is None) == (1, "zeros", True)
        and conv.stride in [(stride, stride) for stride in strides]
        and _is_norm(norm, conv.out_channels)
    )


def _is_block(block: Any) -> bool:
    """The user may have replaced a part, and the kernels trust that the sizes fit."""
    if not (
        is_plain(block, Block) and is_plain(block.body, nn.Sequential) and len(block.body) == 5
    ):
        return False
    (first, first_norm, relu, second, second_norm), shortcut = block.body, block.shortcut
    if not (_is_unit(first, first_norm, (1, 2)) and _is_unit(second, second_norm)):
        return False
    sizes = first.stride[0], first.in_channels, second.out_channels
    if shortcut is None or is_plain(shortcut, nn.Identity):
        fits = shortcut is None or sizes == (1, sizes[1], sizes[1])
    else:
        fits = (
            is_plain(shortcut, nn.Sequential)
            and len(shortcut) == 2
            and is_plain(shortcut[0], Projection)
            and shortcut[0].bias is None
            and sizes == (2, shortcut[0].in_channels, shortcut[0].out_channels)
            and _is_norm(shortcut[1], sizes[2])
        )
    return fits and is_plain(relu, nn.ReLU)


def with_trunk(model: Any, exact_ties: bool) -> nn.Module:
    """Replace a chain's first stem and run of blocks by a `Trunk` of the same layers."""
    layers = list(model) if is_plain(model, nn.Sequential) else []
    blocks = [*map(_is_block, layers), False]
    start = blocks.index(True) - 3 if any(blocks) else -1
    if start < 0 or not (
        _is_unit(*layers[start : start + 2]) and is_plain(layers[start + 2], nn.ReLU)
    ):
        return model
    end = blocks.index(False, start + 3)
    return nn.Sequential(*layers[:start], Trunk(layers[start:end], exact_ties), *layers[end:])
