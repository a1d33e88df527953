"""Images in a folder for each class, optionally under train/ and test/."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradbound.data.labelled import Reading, assemble, stored_bytes
from gradbound.data.split import Source
from gradbound.errors import DataError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
TEST_NAMES = ("test", "val", "valid", "validation")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name))


def _split_folders(root: Path) -> list[Path]:
    by_name = {folder.name.lower(): folder for folder in _subfolders(root)}
    # A class may be called "train", but then it holds images and not class folders.
    if "train" not in by_name or not _subfolders(by_name["train"]):
        return [root]
    return [by_name["train"], *[by_name[name] for name in TEST_NAMES if name in by_name][:1]]


def _list_images(split: Path, skipped: list[Path]) -> list[tuple[Path, str]]:
    if not _subfolders(split):
        raise DataError(f"{split} has no class folders. Put each class's images in its own folder.")
    listed = []
    for folder in _subfolders(split):
        files = [
            path
            for path in sorted(folder.rglob("*"))
            if path.is_file() and not any(map(_is_stray, path.relative_to(folder).parts))
        ]
        images = [path for path in files if path.suffix.lower() in SUFFIXES]
        skipped += [path for path in files if path.suffix.lower() not in SUFFIXES]
        if not images:
            raise DataError(f"Class {folder.name!r} is empty: {folder} holds no images.")
        listed += [(path, folder.name) for path in images]
    return listed


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {path}: {error}") from error


def _check_headers(paths: list[Path], size: int | None, reading: Reading, root: Path) -> None:
    total = 0
    for path in paths:
        with _opened(path) as image:
            reading.check_size(stored_bytes((*image.size, 3), 1), path)
            total += stored_bytes((*((size, size) if size else image.size), 3), 1)
    reading.check_size(total, root)


def _rgb(path: Path, size: int | None) -> np.ndarray:
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(
                f"{path} has 32-bit pixels of unknown range. Save it with 8 or 16 bits."
            )
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(image).transpose(2, 0, 1)


def folder(path: Path, reading: Reading, size: int | None = None) -> Source:
    if not path.is_dir():
        raise DataError(f"dataset.path: {path} is not a folder.")
    skipped: list[Path] = []
    folders = _split_folders(path)
    splits = [_list_images(split, skipped) for split in folders]
    paths = [file for listed in splits for file, _ in listed]
    _check_headers(paths, size, reading, path)
    images = [_rgb(file, size) for file in paths]
    for file, image in zip(paths, images, strict=True):
        if image.shape != images[0].shape:
            raise DataError(
                f"{file} is {image.shape[2]}×{image.shape[1]}, but {paths[0]} is "
                f"{images[0].shape[2]}×{images[0].shape[1]}. Set dataset.size=32 to resize all."
            )
    x = np.stack(images)
    x = x[:, :1] if (x == x[:, :1]).all() else x
    notes = [f"{len(skipped)} files that are not images were skipped"] if skipped else []
    if len(folders) == 2:
        notes.append(f"{folders[1].name}/ is the test split")
    inputs = np.split(x, [len(splits[0])])[: len(splits)]
    labels = [np.array([label for _, label in listed]) for listed in splits]
    return assemble(list(zip(inputs, labels, strict=True)), reading, notes)
