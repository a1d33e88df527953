"""The examples that a certificate is about: how they are split, and how they are found again."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from gradbound.errors import DataError, VerificationError
from gradbound.measure.examples import Examples
from gradbound.measure.user_data import as_examples
from gradbound.seeds import numpy_generator


def independent_examples(data: Any, model: nn.Module) -> Examples:
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        if isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False):
            raise DataError(
                "This DataLoader repeats or reweights examples, so they are not an i.i.d. sample. "
                "Pass its Dataset."
            )
    return as_examples(data, model)


def split_indices(count: int, prior_share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The prior's examples and the bound's. Blind to labels: a stratified share is not i.i.d."""
    size = round(prior_share * count)
    if not 2 <= size <= count - 2:
        raise DataError(f"prior_share={prior_share} of {count} examples leaves one side under two.")
    order = numpy_generator(seed, "prior share").permutation(count)
    return np.sort(order[:size]), np.sort(order[size:])


def example_hashes(examples: Examples) -> np.ndarray:
    rows = examples.x.cpu().contiguous().numpy().reshape(len(examples), -1)
    digests = [
        hashlib.sha256(row.tobytes() + label.to_bytes(8, "little")).digest()[:8]
        for row, label in zip(rows, examples.y.tolist(), strict=True)
    ]
    return np.frombuffer(b"".join(digests), "<i8").copy()


def find_examples(examples: Examples, hashes: np.ndarray) -> Examples:
    """The examples with these hashes, in whatever order the data now comes."""
    wanted, found = Counter(hashes.tolist()), []
    for index, value in enumerate(example_hashes(examples).tolist()):
        if wanted[value]:
            wanted[value] -= 1
            found.append(index)
    if len(found) < len(hashes):
        raise VerificationError(
            f"{len(hashes) - len(found):,} of the certificate's {len(hashes):,} examples are not "
            "in this data. It must be the same data, with the same preprocessing."
        )
    return examples.take(np.array(found))
