"""Any torch Dataset, named by `_target_` and read once."""

from typing import Any

import numpy as np
from PIL import Image

from gradbound.data.labelled import Reading, assemble, stored_bytes
from gradbound.data.split import Source
from gradbound.errors import DataError, GradboundError
from gradbound.measure.runtime import seeded
from gradbound.targets import check_arguments, instantiate


def _input(value: Any) -> np.ndarray:
    """Tensors reach the model in the shape that the Dataset gives them; images as ToTensor's."""
    if isinstance(value, Image.Image):
        pixels = np.asarray(value.convert("L" if value.mode in ("1", "L") else "RGB"))
        return np.atleast_3d(pixels).transpose(2, 0, 1)
    array = np.atleast_1d(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    return array if array.dtype == np.uint8 else array.astype(np.float32)


def _read(spec: dict[str, Any], reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    name, inputs, labels = spec["_target_"], [], []
    try:
        dataset = instantiate(spec, "dataset")
        length = len(dataset) if hasattr(dataset, "__len__") else None
        indexed = length is not None and not hasattr(dataset, "__iter__")
        for item in (dataset[i] for i in range(length or 0)) if indexed else dataset:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise DataError(f"Each item of {name} must be a pair (input, label).")
            inputs.append(_input(item[0]))
            labels.append(np.asarray(item[1]))
            if inputs[-1].shape != inputs[0].shape:
                raise DataError(
                    f"Item {len(inputs) - 1} of {name} has shape {inputs[-1].shape}, "
                    f"but the first has {inputs[0].shape}."
                )
            reading.check_size(stored_bytes((length or len(inputs), *inputs[0].shape), 1), name)
        if not inputs:
            raise DataError(f"{name} is empty.")
        return np.stack(inputs), np.stack(labels)
    except GradboundError:
        raise
    except Exception as error:  # The user's code can raise anything.
        raise DataError(f"Reading {name} failed: {type(error).__name__}: {error}") from error


def custom(reading: Reading, test: dict[str, Any] | None = None, **train: Any) -> Source:
    specs = [train] if test is None else [train, test if "_target_" in test else train | test]
    for spec in specs:
        check_arguments(spec, "dataset")
    # A Dataset that draws random numbers must still be the same data in every job.
    with seeded(reading.split_seed, "dataset"):
        return assemble([_read(spec, reading) for spec in specs], reading)
