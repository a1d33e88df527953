"""The data that a user passes to the library, as tensors. Inputs are never rescaled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from gradbound.adapt.copying import dtype_of
from gradbound.adapt.embeddings import NO_GRADIENT, tables_of
from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import Inputs, LossKind, adapt, interface_of
from gradbound.adapt.padding import MASK, pad_to_longest
from gradbound.errors import DataError, GradboundError
from gradbound.runtime import device_of, seeded

LABEL_KEYS = ("labels", "label", "y", "targets", "target")
# Enough for the checks of a model, which look at the first batch.
FIRST_EXAMPLES = 32
Batch = tuple[Inputs, Tensor | None]


def _tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"The {what} must be numbers in a regular array: {error}") from error


def as_inputs(values: Any) -> Inputs:
    """Return a tensor, or tensors by name. Labels and texts such as file names are left out."""
    if not isinstance(values, Mapping):
        return _tensor(values, "inputs")
    return {
        name: _tensor(value, f"inputs {name!r}")
        for name, value in values.items()
        if name not in LABEL_KEYS
        and not (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value))
    }


def _split(batch: Any, labelled: bool) -> Batch:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return as_inputs(batch[0]), _tensor(batch[1], "labels") if labelled else None
    if not labelled:
        alone = isinstance(batch, tuple | list) and len(batch) == 1
        return as_inputs(batch[0] if alone else batch), None
    if not isinstance(batch, Mapping):
        raise DataError("Each example must be a pair (input, label), or a dict.")
    if len(keys := [key for key in LABEL_KEYS if key in batch]) != 1:
        raise DataError(
            f"A dict must hold its labels under one of {', '.join(LABEL_KEYS)}, and only one. "
            f"This one has the keys {', '.join(map(str, batch))}."
        )
    return as_inputs(batch), _tensor(batch[keys[0]], "labels")


def _whole(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Make the loader keep its last batch, and read a stream once and not once for each worker."""
    batches, is_stream = loader.batch_sampler, isinstance(loader.dataset, IterableDataset)
    if is_stream and (loader.drop_last or loader.num_workers):
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    if not getattr(batches, "drop_last", False):
        return loader
    if type(batches) is not BatchSampler:
        raise DataError("This batch sampler drops its last batch. Give it drop_last=False.")
    return DataLoader(
        loader.dataset,
        batch_sampler=BatchSampler(batches.sampler, batches.batch_size, drop_last=False),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _loaded(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        with seeded(0, "loader"):
            batches, state = iter(loader), torch.get_rng_state()
        while True:
            # The loader's random transforms go on in a stream of their own between batches.
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                batch, state = next(batches, None), torch.get_rng_state()
            if batch is None:
                return
            yield batch
    except GradboundError:
        raise
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"The examples cannot be batched: {error}. Each must be a tensor or an array of one "
            "shape, with a label (for images, add a ToTensor transform)."
        ) from error


def read_batches(data: Any, labelled: bool = True) -> Iterator[Batch]:
    """Yield the user's batches. Without `labelled`, labels are neither needed nor read."""
    batches: Iterable[Any]
    if isinstance(data, DataLoader | Dataset):
        batches = _loaded(_whole(data) if isinstance(data, DataLoader) else DataLoader(data, 128))
    elif (
        isinstance(data, Mapping)
        or (isinstance(data, tuple | list) and len(data) == 2)
        or (not labelled and isinstance(data, Tensor | np.ndarray))
    ):
        batches = [data]
    else:
        raise DataError(
            "data must be a Dataset, a DataLoader, a pair (x, y) or a dict of tensors, "
            f"not {type(data).__name__}."
        )
    found = (_split(batch, labelled) for batch in batches)
    first = next(found, None)
    if first is None:
        raise DataError("The data is empty.")
    _check_sizes(*first)
    return itertools.chain([first], found)


def _check_sizes(inputs: Inputs, y: Tensor | None) -> None:
    if isinstance(inputs, Mapping) and not inputs:
        raise DataError("The dict holds no inputs beside its labels.")
    x = inputs if isinstance(inputs, Tensor) else next(iter(inputs.values()))
    if y is not None and not (y.dim() == 1 or y.shape[1:] == (1,)):
        raise DataError(
            f"Labels must be one class index per example, not of shape {tuple(y.shape)}."
        )
    if x.dim() == 0 or (y is not None and len(x) != len(y)):
        count = "no" if y is None else len(y)
        raise DataError(f"There are inputs of shape {tuple(x.shape)} but {count} labels.")
    if not len(x):
        raise DataError("The data is empty.")


def _checked(x: Tensor, y: Tensor | None, first_row: int) -> Examples:
    y = torch.zeros(len(x)) if y is None else y.flatten()
    if (y.cpu().double() != y.cpu().long()).any() or y.long().min() < 0:
        raise DataError("Labels must be whole numbers from 0.")
    # The extremes show NaN too, and take no second tensor of the data's size.
    if x.is_floating_point() and x.numel() and not torch.stack(x.aminmax()).isfinite().all():
        row = first_row + int(x.isfinite().reshape(len(x), -1).all(1).logical_not().nonzero()[0])
        raise DataError(f"The inputs hold NaN or infinite values, first in example {row}.")
    return Examples(x, y.long())


def encoded(
    batches: Iterable[Batch], model: nn.Module, floats: torch.dtype | None = None
) -> Iterator[Examples]:
    """Put the batches on an adapted model's device, and in its precision or that of `floats`.

    Integer inputs, such as tokens, stay so. Unlabelled examples get the label 0.
    """
    count, shape = 0, None
    for inputs, y in batches:
        _check_sizes(inputs, y)
        x = interface_of(model).packed(inputs, floats or dtype_of(model))
        if x.shape[1:] != (shape := shape or x.shape[1:]):
            raise DataError(
                f"The inputs have shape {tuple(x.shape[1:])} in one batch and {tuple(shape)} in "
                "another. Pad or resize all examples to one shape."
            )
        yield _checked(x, y, count).to(device_of(model))
        count += len(x)


class Stream:
    """A stream reads examples as they are needed. Looking at the first batch does not use it up."""

    def __init__(
        self, read: Callable[[], Iterator[Examples]], started: Iterator[Examples] | None = None
    ) -> None:
        self._read, head = read, []
        self._rest: Iterator[Examples] | None = started or read()
        for batch in self._rest:
            head.append(batch)
            if sum(map(len, head)) >= FIRST_EXAMPLES:
                break
        self._first = joined(head)

    def __iter__(self) -> Iterator[Examples]:
        if self._rest is None:
            yield from self._read()
            return
        yield self._first
        rest, self._rest = self._rest, None
        yield from rest


def stream_for(model: nn.Module, data: Any) -> Stream:
    """Read the user's data for a model that has its interface already."""
    return Stream(lambda: encoded(read_batches(data), model))


def adapt_to(
    model: nn.Module,
    data: Any,
    needs_gradients: bool = False,
    as_logits: bool = True,
    labelled: bool = True,
) -> Stream:
    """Adapt a private copy of the model to the user's data, in place, and return that data."""
    batches = read_batches(data, labelled)
    first, floats = next(batches), dtype_of(model)
    has_floats = any(map(torch.is_floating_point, tree_leaves(first[0])))
    if needs_gradients and not (has_floats or tables_of(model)):
        raise DataError(NO_GRADIENT)
    inputs = tree_map(lambda batch: batch[:3].to(device_of(model)), first[0])
    loss: LossKind = "built-in" if needs_gradients else "none"
    if floats.itemsize < 4:
        # A half-precision model may take float32 and round it only after a first step.
        try:
            adapt(model, inputs, torch.float32, as_logits, loss)
            floats = torch.float32
        except GradboundError:
            adapt(model, inputs, floats, as_logits, loss)
    else:
        adapt(model, inputs, floats, as_logits, loss)
    # A stream may not allow a second reading, and other forms of data have one length anyway.
    is_loader = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    if is_loader and isinstance(inputs, Mapping) and MASK in inputs:
        named = (x for x, _ in read_batches(data, labelled) if isinstance(x, Mapping))
        pad_to_longest(model, named)
    started = encoded(itertools.chain([first], batches), model, floats)
    return Stream(lambda: encoded(read_batches(data, labelled), model, floats), started)


def joined(batches: Iterable[Examples]) -> Examples:
    """Join the batches into one. A single batch is not copied."""
    first, *others = parts = list(batches)
    if not others:
        return first
    return Examples(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))


def as_examples(data: Any, model: nn.Module) -> Examples:
    """Adapt a private copy of the model to the user's data, and return all of that data."""
    return joined(adapt_to(model, data))
