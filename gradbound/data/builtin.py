"""Data that needs no download: a sample of MNIST, and a Gaussian mixture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradbound.data.split import Source, Split
from gradbound.seeds import numpy_generator


def mnist_sample() -> Source:
    """Credited in mnist_sample.md."""
    with np.load(Path(__file__).with_name("mnist_sample.npz")) as file:
        train, test = (
            Split(file[f"x_{name}"][:, None], file[f"y_{name}"].astype(np.int64))
            for name in ("train", "test")
        )
    return Source.of(train, test, num_classes=10)


def gaussian_mixture(
    classes: int,
    shape: Sequence[int],
    spread: float,
    std: float,
    train_size: int,
    test_size: int,
    data_seed: int,
) -> Source:
    means = numpy_generator(data_seed, "means").normal(0.5, spread, (classes, *shape))

    def read(split: str) -> Split:
        generator = numpy_generator(data_seed, split)
        labels = generator.integers(classes, size=train_size if split == "train" else test_size)
        return Split(generator.normal(means[labels], std).astype(np.float32), labels)

    return Source(read, classes, train_size)
