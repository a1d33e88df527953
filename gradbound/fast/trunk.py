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
from gradbound.fast.plain import has_only_library_code, is_plain
from gradbound.fast.winograd import activating_convolution
from gradbound.models.fixup import FixupBlock, Shift
from gradbound.models.resnet import Block, Projection


def _normalised(norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    if isinstance(norm, nn.BatchNorm2d):
        return normalise(norm, x, residual, relu)
    if isinstance(norm, tuple):
        x = x * norm[0] + norm[1]
    y = x if residual is None else x + residual
    return y.relu() if relu else y


@dataclass(frozen=True)
class _Pending:
    """This is relu(norm(x) + residual) + lift, not yet computed. Without a `norm` it is x itself.

    Fixup's `norm` is a scale and a shift.
    """

    x: Tensor
    norm: Any = None
    moments: Tensor | None = None
    residual: Tensor | None = None
    lift: Tensor | None = None

    def computed(self) -> Tensor:
        if self.norm is None:
            return self.x
        y = _normalised(self.norm, self.x, self.residual, relu=True)
        return y if self.lift is None else y + self.lift

    def affine(self) -> Tensor | None:
        """Stack the norm's centre, scale and shift with the lift, and update its statistics."""
        norm, channels = self.norm, self.x.shape[1]
        if norm is None:
            return None
        zeros = self.x.new_zeros(channels)
        if isinstance(norm, nn.Identity | tuple):
            scale, shift = norm if isinstance(norm, tuple) else (1, 0)
            terms = 0, scale, shift, 0 if self.lift is None else self.lift
            return torch.stack([zeros + term for term in terms])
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
        return torch.stack([mean, norm.weight * (variance + norm.eps).rsqrt(), norm.bias, zeros])

    def convolved(
        self, conv: Any, norm: Any, keep: bool, exact_ties: bool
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


class FixupTrunk(Trunk):
    """The same for Fixup's stem and blocks. It rounds exact zeros, so it does not suit probes."""

    def forward(self, x: Tensor) -> Tensor:
        block: Any
        convolved = partial(_Pending.convolved, exact_ties=False)
        pending, _ = convolved(_Pending(x), self.stem[0], (1, self.stem[1].bias), keep=False)
        for block in self.blocks:
            (first, shift, _, lift, second), before = block.body, block.before.bias
            pending, kept = convolved(replace(pending, lift=before), first, (1, shift.bias), True)
            assert kept is not None
            # The kernel keeps the lifted input, which only a projection should get.
            after = block.after.bias - (0 if block.projection else before)
            pending = replace(pending, lift=lift.bias)
            pending, _ = convolved(pending, second, (block.scale, after), keep=False)
            residual = (
                functional.conv2d(kept, block.projection.weight) if block.projection else kept
            )
            pending = replace(pending, residual=residual.to(kept.dtype))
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


def _is_fixup_block(block: Any) -> bool:
    """Compare it with a block as it is built. The meta device draws no random number."""
    if not (is_plain(block, FixupBlock) and isinstance(first := block.body[0], nn.Conv2d)):
        return False
    with torch.device("meta"):
        built = FixupBlock(first.in_channels, first.out_channels, first.stride[0], 1)
    return repr(block) == repr(built) and has_only_library_code(block)


def with_trunk(model: Any, exact_ties: bool) -> nn.Module:
    """Replace a chain's first stem and run of blocks by a `Trunk` of the same layers."""
    layers = list(model) if is_plain(model, nn.Sequential) else []
    fixup = not exact_ties and any(map(_is_fixup_block, layers))
    blocks = [*map(_is_fixup_block if fixup else _is_block, layers), False]
    start = blocks.index(True) - 3 if any(blocks) else -1
    if start < 0:
        return model
    conv, norm, relu = layers[start : start + 3]
    if fixup:
        fits = is_plain(norm, Shift) and _is_unit(conv, nn.Identity())
    else:
        fits = _is_unit(conv, norm, (1, 2))
    if not (fits and is_plain(relu, nn.ReLU)):
        return model
    end = blocks.index(False, start + 3)
    trunk = (FixupTrunk if fixup else Trunk)(layers[start:end], exact_ties)
    return nn.Sequential(*layers[:start], trunk, *layers[end:])
