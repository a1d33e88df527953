"""Random changes to the images that a network trains on. No bound is ever measured on them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradbound.errors import DataError

SHIFT = 2
# How far each entry of a warp's matrix may lie from the identity's: a turn of up to 9°.
WARP = 0.15


def _flipped(x: Tensor) -> Tensor:
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def _shifted(x: Tensor) -> Tensor:
    count, _, height, width = x.shape
    windows = functional.pad(x, (SHIFT,) * 4, "reflect").unfold(2, height, 1).unfold(3, width, 1)
    rows, columns = torch.randint(2 * SHIFT + 1, (2, count), device=x.device)
    return windows[torch.arange(count, device=x.device), :, rows, columns]


def _warped(x: Tensor) -> Tensor:
    matrices = torch.eye(2, 3).to(x) + x.new_empty(len(x), 2, 3).uniform_(-WARP, WARP)
    grid = functional.affine_grid(matrices, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)


CHANGES = {"flip": _flipped, "shift": _shifted, "warp": _warped}


def augmented(x: Tensor, kinds: Sequence[str]) -> Tensor:
    """Change each image on its own: mirror it, shift it by up to two pixels, or map it affinely."""
    if kinds and x.dim() != 4:
        raise DataError(f"augment needs images (n, channels, height, width), not {tuple(x.shape)}.")
    for kind, change in CHANGES.items():
        if kind in kinds:
            x = change(x)
    return x
