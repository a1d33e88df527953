"""The one door to the fast paths. Each is tested against float64 autograd."""

from typing import Literal

from torch import nn

from gradbound.fast.conv_pool import fuse

Use = Literal["fitting", "penalty"]


def prepare(model: nn.Module, use: Use) -> nn.Module:
    """A stand-in that computes the model's function from the same parameters, under their names.

    "fitting" allows one derivative by the weights, and "penalty" a second one through the inputs.
    """
    return fuse(model, "training" if use == "fitting" else use)
