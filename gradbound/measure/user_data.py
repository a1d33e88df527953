"""The data that a user passes to the library, as tensors. Inputs are never rescaled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from gradbound.errors import DataError
from gradbound.measure.examples import Examples
from gradbound.measure.inspection import dtype_of
from gradbound.measure.runtime import device_of, seeded


def _tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"The {what} must be numbers in a regular array: {error}") from error


def _joined(loader: DataLoader[Any]) -> tuple[Tensor, Tensor]:
    try:
        with seeded(0, "loader"):
            batches = list(loader)
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"The examples cannot be batched: {error}. Each must be a tensor or an array of one "
            "shape, with a label (for images, add a ToTensor transform)."
        ) from error
    if not batches:
        raise DataError("The data is empty.")
    if not all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in batches):
        raise DataError("Each example must be a pair (input, label).")
    inputs, labels = zip(*batches, strict=True)
    return (
        torch.cat([_tensor(batch, "inputs") for batch in inputs]),
        torch.cat([_tensor(batch, "labels") for batch in labels]),
    )


def read_pair(data: Any) -> tuple[Tensor, Tensor]:
    if isinstance(data, DataLoader):
        return _joined(data)
    if isinstance(data, Dataset):
        return _joined(DataLoader(data, batch_size=512))
    if isinstance(data, tuple | list) and len(data) == 2:
        return _tensor(data[0], "inputs"), _tensor(data[1], "labels")
    raise DataError(
        f"data must be a Dataset, a DataLoader or a pair (x, y), not {type(data).__name__}."
    )


def as_examples(data: Any, model: nn.Module, needs_gradients: bool = False) -> Examples:
    """On the model's device and in its precision. Integer inputs, such as tokens, stay so."""
    x, y = read_pair(data)
    y = y[:, 0] if y.dim() == 2 and y.shape[1] == 1 else y
    if y.dim() != 1:
        raise DataError(
            f"Labels must be one class index per example, not of shape {tuple(y.shape)}."
        )
    if x.dim() == 0 or len(x) != len(y):
        raise DataError(f"There are inputs of shape {tuple(x.shape)} but {len(y)} labels.")
    if not len(y):
        raise DataError("The data is empty.")
    if (y != y.long()).any() or y.long().min() < 0:
        raise DataError("Labels must be whole numbers from 0.")
    if x.is_floating_point():
        x = x.to(dtype_of(model))
        if not x.isfinite().all():
            row = int(x.isfinite().reshape(len(x), -1).all(1).logical_not().nonzero()[0])
            raise DataError(f"The inputs hold NaN or infinite values, first in example {row}.")
    elif needs_gradients:
        raise DataError(
            f"Input gradients need floating-point inputs, not {x.dtype}. "
            "Scale pixels as the model expects them; for tokens, pass the embeddings."
        )
    return Examples(x, y.long()).to(device_of(model))
