"""Whether the folders at the top of an image folder are splits or classes."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from gradbound.errors import DataError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
TRAIN_WORDS = ("train", "training")
# In order of preference.
TEST_WORDS = ("test", "val", "valid", "validation", "testing", "dev", "eval", "holdout")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    """In sorted order, without those that operating systems leave behind."""
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name))


def files_under(folder: Path) -> list[Path]:
    """At any depth and in sorted order, without those that operating systems leave behind."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(map(_is_stray, path.relative_to(folder).parts))
    ]


def is_image(path: Path) -> bool:
    """By the file's suffix."""
    return path.suffix.lower() in SUFFIXES


def _is_called(name: str, words: Sequence[str]) -> bool:
    """As `Training`, `seg_train` and `trainset2` are called train."""
    found = {re.sub("(set|data|images)$", "", word) for word in re.findall("[a-z]+", name.lower())}
    return not found.isdisjoint(words)


def _best_called(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """The folder with the best of these words as its name, or else all that contain one."""
    for word in words:
        if exact := [folder for folder in folders if folder.name.lower() == word]:
            return exact
    return [folder for folder in folders if _is_called(folder.name, words)]


def _ambiguous(root: Path, folders: Sequence[Path], reason: str) -> DataError:
    names = [folder.name for folder in folders]
    return DataError(
        f"The folders {', '.join(names[:6])} in {root} could be splits or classes: {reason}. "
        f"Name the training and test splits, as in 'dataset.splits=[{','.join(names[:2])}]'"
        ", or set 'dataset.splits=[]' if they are classes."
    )


def _by_structure(root: Path) -> list[Path]:
    """Splits hold class folders of the same names. Their own names only say which is which."""
    tops = [top for top in subfolders(root) if any(map(is_image, files_under(top)))]
    inner = {top: {folder.name for folder in subfolders(top)} for top in tops}
    nested = [top for top in tops if inner[top]]
    split_words = TRAIN_WORDS + TEST_WORDS
    trains = _best_called(nested, TRAIN_WORDS)
    others = [top for top in tops if top not in trains]
    tests = _best_called([top for top in others if inner[top]], TEST_WORDS)
    tests = tests or _best_called(others, TEST_WORDS)
    if trains and (tests or not others):
        if len(trains) > 1 or len(tests) > 1:
            raise _ambiguous(root, trains + tests, "several are named like the same split")
        return trains + tests
    # cat/train and dog/train are classes, with the splits inside them.
    classes = {top: {n for n in inner[top] if not _is_called(n, split_words)} for top in nested}
    for first, second in itertools.combinations(nested, 2):
        shared = classes[first] & classes[second]
        if len(shared) >= 2 and 2 * len(shared) > min(len(inner[first]), len(inner[second])):
            raise _ambiguous(root, [first, second], f"both hold {', '.join(sorted(shared)[:3])}")
    if trains and len(nested) < len(tops):
        raise _ambiguous(root, trains + others, f"{trains[0].name} holds folders, and not all do")
    if len(tops) > 1 and all(_is_called(top.name, split_words) for top in tops):
        raise _ambiguous(root, tops, "they are named like splits, but hold no class folders")
    return [root]


def split_folders(root: Path, named: Sequence[str] | None) -> list[Path]:
    """[train, test], [train], or [root] if the top folders are classes.

    `named` is `dataset.splits`, the user's own answer.
    """
    if named is None:
        return _by_structure(root)
    folders = [root / name for name in named]
    for folder in folders:
        if not folder.is_dir():
            raise DataError(f"dataset.splits: {folder} is not a folder.")
    if len(folders) > 2 or len({folder.resolve() for folder in folders}) < len(folders):
        raise DataError(
            "dataset.splits takes a training folder, and at most one other for testing."
        )
    return folders or [root]
