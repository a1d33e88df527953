"""Running the part of a model that no random weight touches only once for each example.

A pass is recorded at the level of torch's functions. The calls that a random weight reaches form
the head, and the tensors that enter them from the rest are its features. Every later pass is
recorded too, and must make the same calls, so the head is the user's function or is not used.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import Interface, interface_of, set_interface
from gradbound.adapt.packing import Field, pack, unpack
from gradbound.adapt.user_data import joined
from gradbound.models.backbone import stored_features
from gradbound.progress import progress
from gradbound.runtime import model_state
from gradbound.safeguards.model import poisoned
from gradbound.safeguards.watching import tensors_in

log = logging.getLogger(__name__)

# Features are kept if they are no larger than this, or than the inputs.
MOST_FEATURES = 8192
SIZES = (3, 5)
# These read a tensor's form, and never its values.
_METADATA = {"__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "element_size"}


class _NoHeadError(Exception):
    """The pass cannot be split, and the whole model is run instead."""


@dataclass(frozen=True)
class _Slot:
    """Refers to a "weight" by name, or to the n-th "incoming" tensor or "result" of a pass."""

    kind: str
    key: str | int


@dataclass(frozen=True)
class _PerExample:
    """A whole number that grows with the batch, as in `h.view(len(h), -1)`."""

    factor: int


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    layout: TreeSpec
    arguments: list[Any]


class _Recording(TorchFunctionMode):
    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.incoming: list[Tensor] = []
        self.work = {"fixed": 0, "random": 0}
        self.obstacle = ""
        self._results: list[Tensor] = []
        self._random = {id(model.get_parameter(name)): _Slot("weight", name) for name in names}
        self._constant = set(map(id, model_state(model).values()))

    def slot(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._random:
            return self._random[id(value)]
        self.incoming.append(value if id(value) in self._constant else value.clone())
        return _Slot("incoming", len(self.incoming) - 1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = tuple(tuple(value) if isinstance(value, torch.Size) else value for value in args)
        leaves, layout = tree_flatten((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        fixed = [(t, t._version) for t in tensors if id(t) not in self._random]
        is_random, name = len(fixed) < len(tensors), getattr(func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        made = tensors_in(result)
        if made:
            self.work["random" if is_random else "fixed"] += sum(map(torch.numel, tensors))
        if not is_random or (not made and (name in _METADATA or name.startswith("is_"))):
            return result
        if not made or any(tensor._version != version for tensor, version in fixed):
            self.obstacle = f"{name} takes a random value out of torch, or writes it in place"
        self.calls.append(_Call(func, layout, list(map(self.slot, leaves))))
        for tensor in made:
            self._random[id(tensor)] = _Slot("result", len(self._results))
            self._results.append(tensor)
        return result


def _record(model: nn.Module, names: Sequence[str], x: Tensor) -> tuple[_Recording, _Slot, Tensor]:
    with _Recording(model, names) as recording:
        logits = model(x.clone())
    if recording.obstacle:
        raise _NoHeadError(recording.obstacle)
    return recording, recording.slot(logits), logits


def _general(first: _Call, second: _Call) -> _Call:
    """Derive the call for any size of batch from those for the two `SIZES`."""

    def argument(a: Any, b: Any) -> Any:
        grows = type(a) is type(b) is int and a != b and a * SIZES[1] == b * SIZES[0]
        return _PerExample(a // SIZES[0]) if grows else a

    return replace(first, arguments=list(map(argument, first.arguments, second.arguments)))


class Head(nn.Module):
    """The random part of a model, on packed features. It shares the weights and their names."""

    def __init__(self, model: nn.Module, names: Sequence[str], x: Tensor) -> None:
        super().__init__()
        batches = [x[(torch.arange(size) + size).to(x.device) % len(x)] for size in SIZES]
        (first, self._output, _), (second, _, _) = (_record(model, names, b) for b in batches)
        with poisoned(model, names):
            if any(t.isnan().any() for t in _record(model, names, batches[0])[0].incoming):
                raise _NoHeadError("a random weight is used where its calls are not watched")
        self.saves_work = first.work["fixed"] > first.work["random"]
        self._calls = list(map(_general, first.calls, second.calls))
        self._fields: list[Field] = []
        self._constants: dict[str | int, Tensor] = {}
        for number, (a, b) in enumerate(zip(first.incoming, second.incoming, strict=False)):
            if a.shape == b.shape:
                self._constants[number] = a
            elif (len(a), len(b)) == SIZES and a.shape[1:] == b.shape[1:]:
                self._fields.append(Field.of(str(number), a))
            else:
                raise _NoHeadError("a feature does not have the examples along its first axis")
        if not self._fields:
            raise _NoHeadError("no feature reaches a random weight")
        self._names = names
        for name in names:
            *path, last = name.split(".")
            owner: nn.Module = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
            owner.register_parameter(last, model.get_parameter(name))
        self.width = max(self.features(model, batch)[0].numel() for batch in batches)

    def features(self, model: nn.Module, x: Tensor) -> Tensor:
        """Compute what `forward` takes, by a whole pass with which it must agree."""
        if len(x) == 1:
            return self.features(model, torch.cat([x, x]))[:1]
        recording, output, logits = _record(model, self._names, x)

        def sized(value: Any) -> Any:
            return value.factor * len(x) if isinstance(value, _PerExample) else value

        calls = [replace(call, arguments=list(map(sized, call.arguments))) for call in self._calls]
        if recording.calls != calls or output != self._output:
            raise _NoHeadError("its calls depend on the inputs")
        for number, constant in self._constants.items():
            found = recording.incoming[int(number)]
            if found is not constant and not torch.equal(found, constant):
                raise _NoHeadError("a tensor that has no row for each example depends on them")
        incoming = {str(number): tensor for number, tensor in enumerate(recording.incoming)}
        features = pack(self._fields, incoming, logits.dtype)
        if not torch.allclose(self(features), logits, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise _NoHeadError("its recorded calls give other logits")
        return features

    def forward(self, features: Tensor) -> Tensor:
        """Replay the recorded calls, which gives the model's logits."""
        incoming = self._constants | {int(n): t for n, t in unpack(self._fields, features).items()}
        results: list[Tensor] = []

        def value_of(argument: Any) -> Any:
            if isinstance(argument, _PerExample):
                return argument.factor * len(features)
            if not isinstance(argument, _Slot):
                return argument
            if argument.kind == "weight":
                return attrgetter(str(argument.key))(self)
            if argument.kind == "result":
                return results[int(argument.key)]
            return incoming[argument.key]

        for call in self._calls:
            args, kwargs = tree_unflatten(map(value_of, call.arguments), call.layout)
            results += tensors_in(call.function(*args, **kwargs))
        return value_of(self._output)


def _in_passes(batches: Iterable[Examples]) -> Iterator[Examples]:
    """Regroup the examples into chunks of the size of one pass."""
    waiting: list[Examples] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= batch.chunk_size:
            yield from joined(waiting).chunks(batch.chunk_size)
            waiting = []
    if waiting:
        yield joined(waiting)


@torch.no_grad()
def find_head(model: nn.Module, names: Sequence[str], x: Tensor) -> Head | None:
    """Return None unless most of the work precedes the weights `names`, and can be split off."""
    try:
        head = Head(model, names, x)
    except (_NoHeadError, RuntimeError, ValueError) as error:
        log.debug("The whole model is run for every draw: %s.", error)
        return None
    return head if head.saves_work and head.width <= max(MOST_FEATURES, x[0].numel()) else None


@torch.no_grad()
def past_frozen_part(
    model: nn.Module, names: Sequence[str], batches: Iterable[Examples], x: Tensor
) -> tuple[nn.Module, Examples]:
    """Return a network with the weights `names` and its examples, to replace model and data.

    They are the head and its features where that saves work, and then no input is kept.
    `batches` must allow a second reading, for when a later batch shows that there is no head.
    `x` are a few inputs like theirs.
    """
    head = find_head(model, names, x)
    if head is not None:
        chunks = progress(_in_passes(batches), "running the frozen part", "chunk")
        try:
            with stored_features(model, names):
                features = joined(Examples(head.features(model, c.x), c.y) for c in chunks)
            pairs = Interface(needs_pairs=interface_of(model).needs_pairs)
            return set_interface(head, pairs), features
        except _NoHeadError as error:
            log.info("The whole model is run for every draw: %s.", error)
    return model, joined(batches)
