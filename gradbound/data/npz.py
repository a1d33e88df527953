"""Arrays in a NumPy .npz file: x_train, y_train, x_test, y_test, or x, y."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from gradbound.data.labelled import Reading, assemble, stored_bytes
from gradbound.data.split import Source
from gradbound.errors import DataError

LAYOUTS = (("x_train", "y_train", "x_test", "y_test"), ("x_train", "y_train"), ("x", "y"))
KEYS = {key for layout in LAYOUTS for key in layout}
CHANNEL_COUNTS = (1, 3, 4)


def _members(archive: zipfile.ZipFile, path: Path) -> list[str]:
    names = archive.namelist()
    keys = [name.removesuffix(".npy").lower() for name in names]
    found = sorted(key for key in keys if key in KEYS)
    for layout in LAYOUTS:
        if found == sorted(layout):
            return [names[keys.index(key)] for key in layout]
    held = ", ".join(name.removesuffix(".npy") for name in names) or "nothing"
    raise DataError(
        f"{path} holds {held}. It needs either x_train, y_train, x_test and y_test, or x and y: "
        "once each, in any letter case."
    )


def _claimed_bytes(archive: zipfile.ZipFile, member: str, path: Path) -> int:
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise DataError(
            f"{member} in {path} holds Python objects, and pickles are not loaded. "
            "Save numbers, or texts with astype(str)."
        )
    return max(stored_bytes(shape, dtype.itemsize), archive.getinfo(member).file_size)


def _read_arrays(path: Path, reading: Reading) -> list[np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive, path)
            reading.check_size(sum(_claimed_bytes(archive, m, path) for m in members), path)
            return [npy.read_array(archive.open(m), allow_pickle=False) for m in members]
    except DataError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot read {path} as an .npz file: {error}") from error


def channels_first(x: np.ndarray, channels: str = "auto") -> np.ndarray:
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4:
        raise DataError(f"Inputs of shape {x.shape} and type {x.dtype} are not features or images.")
    if x.ndim < 4:
        return x if x.ndim == 2 else x[:, None]
    if channels == "auto":
        first, middle, last = x.shape[1:]
        by_count = (first in CHANNEL_COUNTS, last in CHANNEL_COUNTS)
        by_square = (middle == last, middle == first)
        is_first, is_last = by_count if by_count[0] != by_count[1] else by_square
        if is_first == is_last:
            raise DataError(
                f"Inputs of shape {x.shape} could have their channels first or last. "
                "Set dataset.channels=first or dataset.channels=last."
            )
        channels = "first" if is_first else "last"
    return x if channels == "first" else x.transpose(0, 3, 1, 2)


def _fits_a_byte(x: np.ndarray) -> bool:
    return bool(x.min(initial=0) >= 0 and x.max(initial=0) <= 255 and (x == np.round(x)).all())


def _are_pixels(inputs: list[np.ndarray]) -> bool:
    if not all(x.dtype.kind != "b" and _fits_a_byte(x) for x in inputs):
        if any(x.dtype == np.uint8 for x in inputs):
            raise DataError("One split is uint8 pixels and the other is not. Save both alike.")
        return False
    largest = max(x.max(initial=0) for x in inputs)
    is_bytes, is_image = inputs[0].dtype == np.uint8, inputs[0].ndim == 4
    if largest > 1 and (is_bytes or (is_image and largest > 127)):
        return True
    if is_bytes or largest == 255 or (is_image and largest > 1):
        raise DataError(
            f"The inputs are whole numbers from 0 to {largest:g} of type {inputs[0].dtype}. Set "
            "dataset.pixels=true to divide them by 255, or dataset.pixels=false to keep them."
        )
    return False


def npz(
    path: Path, reading: Reading, channels: str = "auto", pixels: bool | str = "auto"
) -> Source:
    arrays = _read_arrays(path, reading)
    inputs = [channels_first(x, channels) for x in arrays[::2]]
    if pixels == "auto":
        pixels = _are_pixels(inputs)
    with np.errstate(over="ignore"):
        if pixels and all(map(_fits_a_byte, inputs)):
            inputs = [x.astype(np.uint8) for x in inputs]
        else:
            inputs = [x.astype(np.float32) / np.float32(255 if pixels else 1) for x in inputs]
    notes = ["inputs are divided by 255"] if pixels else []
    return assemble(list(zip(inputs, arrays[1::2], strict=True)), reading, notes)
