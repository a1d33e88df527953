"""The user's inputs and labels, in any usual form, made into checked splits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradbound.data.split import Source, Split
from gradbound.errors import DataError
from gradbound.seeds import numpy_generator


@dataclass(frozen=True)
class LoadOptions:
    """The options that all of the user's data sets share (conf/dataset/shared/own_data.yaml)."""

    test_share: float
    split_seed: int
    stratify: bool
    max_bytes: int

    def check_size(self, claimed: int, what: object) -> None:
        """Refuse `what` before it is read, if it would take more than `max_bytes`."""
        if claimed > self.max_bytes:
            raise DataError(
                f"{what} claims {claimed:,} bytes, over the limit of {self.max_bytes:,}. "
                "If that is right, raise dataset.max_bytes."
            )


def label_vector(labels: np.ndarray, what: str) -> np.ndarray:
    """Whole numbers or texts, one for each example."""
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.reshape(-1)
    if labels.ndim == 2:
        if labels.dtype.kind not in "biuf" or not (
            np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        ):
            raise DataError(f"{what} has shape {labels.shape}, but its rows are not one-hot.")
        return labels.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise DataError(f"{what} is not labels: shape {labels.shape}, type {labels.dtype}.")
    if labels.dtype.kind in "SU":
        texts = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
        return _numbers_if_possible(np.char.strip(texts))
    if not np.isfinite(labels).all():
        raise DataError(f"{what} holds NaN or infinite labels.")
    if (labels != np.round(labels)).any():
        raise DataError(f"{what} holds fractions; labels must be whole numbers or texts.")
    return labels.astype(np.int64)


def _numbers_if_possible(texts: np.ndarray) -> np.ndarray:
    """So that "2" comes before "10", as 2 does before 10. "01" and "1" stay two classes."""
    try:
        numbers = texts.astype(np.int64)
    except (ValueError, OverflowError):
        return texts
    return numbers if len(np.unique(numbers)) == len(np.unique(texts)) else texts


def _check_inputs(x: np.ndarray, labels: np.ndarray, split: str) -> None:
    if len(x) != len(labels):
        raise DataError(f"The {split} data has {len(x)} inputs but {len(labels)} labels.")
    if not x.size:
        raise DataError(f"The {split} data is empty.")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))[0]
        raise DataError(f"The {split} inputs hold NaN or infinite values, first in example {row}.")


def _require(labels: np.ndarray, names: list[object], least: int, where: str) -> None:
    for name, count in zip(names, np.bincount(labels, minlength=len(names)), strict=True):
        if count < least:
            amount = {0: "is empty", 1: "has only one example"}.get(count, f"has {count} examples")
            raise DataError(f"Class {name!r} {amount} in {where}; it needs at least {least}.")


def _held_out(labels: np.ndarray, options: LoadOptions) -> np.ndarray:
    generator, chosen = (
        numpy_generator(options.split_seed, "test split"),
        np.zeros(len(labels), bool),
    )
    order = generator.permutation(len(labels))
    groups = [order[labels[order] == y] for y in np.unique(labels)] if options.stratify else [order]
    for group in groups:
        # A class's covariance takes two held-out examples.
        size = min(len(group) - 1, max(2, round(options.test_share * len(group))))
        chosen[group[:size]] = True
    return chosen


def assemble(
    parts: Sequence[tuple[np.ndarray, np.ndarray]], options: LoadOptions, notes: Sequence[str] = ()
) -> Source:
    """`parts` is [(x, labels)] or [train, test], with inputs as in `Split`."""
    split_names, notes = ["training", "test"][: len(parts)], list(notes)
    vectors = [
        label_vector(y, f"The {name} labels' array")
        for name, (_, y) in zip(split_names, parts, strict=True)
    ]
    for name, (x, _), labels in zip(split_names, parts, vectors, strict=True):
        _check_inputs(x, labels, name)
    if len({x.shape[1:] for x, _ in parts}) > 1:
        shapes = " and ".join(str(x.shape[1:]) for x, _ in parts)
        raise DataError(f"The training and test inputs differ in shape: {shapes}.")
    if len({labels.dtype.kind for labels in vectors}) > 1:
        raise DataError("The labels are numbers in one split and texts in the other.")
    one_hot = [y.shape[1] for _, y in parts if y.ndim == 2 and 1 not in y.shape]
    classes = np.unique(np.concatenate([*vectors, *map(np.arange, one_hot)]))
    names = classes.tolist()
    if len(names) < 2:
        raise DataError(f"Every example has the label {names[0]!r}; there must be two classes.")
    if names != list(range(len(names))):
        shown = ", ".join(map(repr, names[:12])) + ", …" * (len(names) > 12)
        notes.append(f"classes 0 to {len(names) - 1} are {shown}")
    splits = [
        Split(np.ascontiguousarray(x), np.searchsorted(classes, labels))
        for (x, _), labels in zip(parts, vectors, strict=True)
    ]
    if len(splits) == 1:
        _require(splits[0].y, names, 3, "the data, which must also give a test split")
        test = _held_out(splits[0].y, options)
        splits = [splits[0].take(~test), splits[0].take(test)]
        how = "by class" if options.stratify else "at random"
        notes.append(
            f"no test split given: {test.sum():,} of {len(test):,} examples held out {how}, "
            f"with split_seed={options.split_seed}"
        )
    else:
        for name, split in zip(split_names, splits, strict=True):
            _require(split.y, names, 2, f"the {name} split")
    return Source.of(splits[0], splits[1], len(names), "; ".join(notes))


def stored_bytes(shape: Sequence[int], itemsize: int) -> int:
    """Inputs end up as float32, whatever they were stored as."""
    return math.prod(shape) * max(itemsize, 4)
