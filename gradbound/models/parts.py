"""Pieces that the nets share."""

from collections.abc import Sequence

from torch import nn

from gradbound.checks import one_of
from gradbound.errors import ModelError

SIDE = 32
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}
ACTIVATION = one_of(*ACTIVATIONS)


def activation_layer(name: str) -> nn.Module:
    """Build one of ACTIVATIONS, with PyTorch's default arguments."""
    return ACTIVATIONS[ACTIVATION.check("activation", name)]()


def image_shape(input_shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the channels, height and width once `padding` has been applied."""
    if len(input_shape) != 3:
        raise ModelError(
            f"A convolutional net needs images, but each input has shape {tuple(input_shape)}. "
            "Use model=mlp for flat features."
        )
    channels, height, width = input_shape
    return channels, max(height, SIDE), max(width, SIDE)


def padding(input_shape: Sequence[int]) -> list[nn.Module]:
    """Pad small images to 32×32 inside the net, so that gradients are by the real pixels."""
    _, height, width = image_shape(input_shape)
    rows, columns = height - input_shape[1], width - input_shape[2]
    if not rows and not columns:
        return []
    return [nn.ZeroPad2d((columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))]


def pooled_classifier(channels: int, num_classes: int, dropout: float = 0.0) -> list[nn.Module]:
    """Average over the pixels, and apply one dense layer."""
    dropped = [nn.Dropout(dropout)] if dropout else []
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *dropped, nn.Linear(channels, num_classes)]
