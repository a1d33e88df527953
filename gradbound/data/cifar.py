"""CIFAR-10 and CIFAR-100, in the official binary layout or in torchvision's."""

import hashlib
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradbound.data.download import Archive, ensure_files
from gradbound.data.split import Source, Split
from gradbound.errors import DataError

SHAPE = (3, 32, 32)
PIXELS = 3 * 32 * 32
MAX_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Layout:
    """Where a CIFAR data set keeps its files and labels. `publisher` is torchvision's class."""

    publisher: str
    num_classes: int
    binary_folder: str
    binary_files: dict[str, list[str]]
    label_bytes: int
    label_key: str


CIFAR10 = Layout(
    "CIFAR10",
    10,
    "cifar-10-batches-bin",
    {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]},
    1,
    "labels",
)
CIFAR100 = Layout(
    "CIFAR100",
    100,
    "cifar-100-binary",
    {"train": ["train.bin"], "test": ["test.bin"]},
    2,
    "fine_labels",
)


def _content(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a CIFAR file.")
    return path.read_bytes()


def _read_binary(path: Path, layout: Layout) -> Split:
    content, record = _content(path), layout.label_bytes + PIXELS
    if not content or len(content) % record:
        raise DataError(f"{path} is cut off: its size is no multiple of {record} bytes.")
    records = np.frombuffer(content, np.uint8).reshape(-1, record)
    labels = records[:, layout.label_bytes - 1].astype(np.int64)
    if labels.max() >= layout.num_classes:
        raise DataError(f"{path} is not {layout.publisher}: it holds the label {labels.max()}.")
    return Split(records[:, layout.label_bytes :].reshape(-1, *SHAPE), labels)


def _read_pickle(path: Path, md5: str, layout: Layout) -> Split:
    content = _content(path)
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise DataError(
            f"{path} is a pickle whose MD5 sum is not the official one, so it is not loaded. "
            f"Delete it to download it again, or use the binary layout ({layout.binary_folder})."
        )
    batch = pickle.loads(content, encoding="latin1")
    return Split(batch["data"].reshape(-1, *SHAPE), np.array(batch[layout.label_key], np.int64))


def _read_torchvision(data_dir: Path, split: str, layout: Layout) -> list[Split]:
    import torchvision.datasets

    dataset = getattr(torchvision.datasets, layout.publisher)
    listed = dataset.train_list if split == "train" else dataset.test_list
    sums = {data_dir / dataset.base_folder / name: md5 for name, md5 in listed}
    try:
        ensure_files(list(sums), data_dir, lambda: [Archive([dataset.url], dataset.tgz_md5)])
    except DataError as error:
        files = ", ".join(layout.binary_files[split])
        raise DataError(
            f"{error} The binary layout will also do: {files} in {data_dir / layout.binary_folder}."
        ) from error
    return [_read_pickle(path, md5, layout) for path, md5 in sums.items()]


def _source(data_dir: Path, layout: Layout) -> Source:
    def read(split: str) -> Split:
        binary = [data_dir / layout.binary_folder / name for name in layout.binary_files[split]]
        if all(path.exists() for path in binary):
            parts = [_read_binary(path, layout) for path in binary]
        else:
            parts = _read_torchvision(data_dir, split, layout)
        return Split(np.concatenate([p.x for p in parts]), np.concatenate([p.y for p in parts]))

    return Source(read, layout.num_classes, train_size=50_000)


def cifar10(data_dir: Path) -> Source:
    """CIFAR-10 from `data_dir`, downloaded if it is not there."""
    return _source(data_dir, CIFAR10)


def cifar100(data_dir: Path) -> Source:
    """CIFAR-100 with its fine labels, from `data_dir`, downloaded if it is not there."""
    return _source(data_dir, CIFAR100)
