"""Convolutional nets given layer by layer, for certificates, where every weight costs KL."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradbound.errors import ModelError
from gradbound.models.budgeted import dense_layers
from gradbound.models.parts import image_shape


class WithMirrorImages(nn.Module):
    """In eval mode, this appends each image's mirror image to the batch."""

    def forward(self, x: Tensor) -> Tensor:
        return x if self.training else torch.cat([x, x.flip(3)])


class MeanOfMirrorImages(nn.Module):
    """In eval mode, this averages the logits of each image and of its mirror image."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits if self.training else logits.unflatten(0, (2, -1)).mean(0)


def convnet(
    input_shape: Sequence[int],
    num_classes: int,
    channels: Sequence[int] = (8, 12),
    kernel_size: int = 5,
    padded: bool = False,
    repeats: int = 1,
    batchnorm: bool = False,
    hidden: Sequence[int] = (),
    pooled: bool = False,
    mirror: bool = False,
) -> nn.Sequential:
    """Build a stage for each entry of `channels`: convolution, pooling, and `repeats` − 1 more."""
    image_shape(input_shape)
    inputs, rows, columns = input_shape
    padding, trimmed = (kernel_size // 2, 0) if padded else (0, kernel_size - 1)
    layers: list[nn.Module] = []
    for outputs in channels:
        for repeat in range(repeats if layers else 1):
            layers.append(nn.Conv2d(inputs, outputs, kernel_size, padding=padding))
            inputs, rows, columns = outputs, rows - trimmed, columns - trimmed
            pooling = [] if repeat else [nn.MaxPool2d(2)]
            rows, columns = (rows // 2, columns // 2) if pooling else (rows, columns)
            # BatchNorm after pooling has a quarter of the work; ReLU before it lets the block fuse.
            normalised = [*pooling, nn.BatchNorm2d(outputs), nn.ReLU()]
            layers += normalised if batchnorm else [nn.ReLU(), *pooling]
    if min(rows, columns) < 1:
        raise ModelError(f"Images of shape {tuple(input_shape)} are too small for this convnet.")
    if pooled:
        layers.append(nn.MaxPool2d((rows, columns)))
        rows = columns = 1
    layers += dense_layers([inputs * rows * columns, *hidden, num_classes])
    if mirror:
        layers = [WithMirrorImages(), *layers, MeanOfMirrorImages()]
    return nn.Sequential(*layers)
