"""The check that no tensor of a model carries the data into its prior.

Each one is drawn afresh, declared independent by the user, paid for by its size, or refused.
"""

import contextlib
import fnmatch
import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbound.adapt.copying import private_copy
from gradbound.adapt.layers import running_normalisations, singular_vectors
from gradbound.errors import ModelError, VerificationError
from gradbound.runtime import model_state, tensor_digest, trainable_names
from gradbound.safeguards.merging import refuse_merging
from gradbound.safeguards.model import foreign_parameter_error
from gradbound.safeguards.watching import OutsideTensor, TensorWatch, all_values, tensors_in

log = logging.getLogger(__name__)

# 256 numbers in float32. Paying for more would leave little of any bound.
MOST_BITS_PAID = 8192
MOST_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Accounts:
    """These are the fixed tensors that a prior holds beside its own draws.

    `declared` gives the number of values under each name that the user declared independent.
    `paid_bits` gives the size of each undeclared constant: a union bound over all of its possible
    values costs that many bits.
    """

    declared: dict[str, int] = field(default_factory=dict)
    paid_bits: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(bits < 0 for bits in self.paid_bits.values()):
            raise VerificationError("A constant cannot cost fewer than 0 bits.")

    def __or__(self, other: "Accounts") -> "Accounts":
        return Accounts(self.declared | other.declared, self.paid_bits | other.paid_bits)

    @property
    def nats(self) -> float:
        """The undeclared constants add this much to the divergence."""
        return math.log(2) * sum(self.paid_bits.values())

    def lines(self) -> list[str]:

        def listed(sizes: dict[str, int], unit: str) -> str:
            names = [f"{name} ({size:,})" for name, size in Counter(sizes).most_common()]
            return f"{sum(sizes.values()):,} {unit}: {first_few(names)}"

        lines = []
        if self.declared:
            lines.append(f"declared independent of the data, {listed(self.declared, 'values')}")
        if self.paid_bits:
            lines.append(f"undeclared constants paid for, {listed(self.paid_bits, 'bits')}")
        return lines


def first_few(names: Sequence[str]) -> str:
    shown, more = ", ".join(names[:MOST_NAMES_SHOWN]), len(names) - MOST_NAMES_SHOWN
    return f"{shown}, and {more} more" if more > 0 else shown


def is_declared(name: str, patterns: Sequence[str]) -> bool:
    """A pattern is a name, the name of a module that holds it, or has wildcards."""
    return any(fnmatch.fnmatchcase(name, p) or name.startswith(f"{p}.") for p in patterns)


def with_true_names(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Add the registered name of each module that a pattern reaches by another name.

    In `transformers`, for example, `base_model` is a property that stands for `bert`.
    """
    names = {id(module): name for name, module in model.named_modules() if name}
    found = list(patterns)
    for pattern in patterns:
        path = pattern.removesuffix(".*")
        with contextlib.suppress(AttributeError, KeyError):
            found.append(names[id(model.get_submodule(path))] + pattern.removeprefix(path))
    return list(dict.fromkeys(found))


def _arrays_in(value: Any, seen: set[int]) -> Iterator[Tensor | np.ndarray]:
    """Yield the unseen arrays that can be reached, as in a fitted scaler or behind its method."""
    # A pruning hook may hold its first mask, but it applies only the module's buffer.
    irrelevant = type | ModuleType | logging.Logger | BasePruningMethod
    if id(value) in seen or isinstance(value, irrelevant):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | np.ndarray):
        yield value
        return
    if isinstance(value, dict | list | tuple | set):
        inside = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        inside = [value.__self__, value.__func__]
    else:
        inside = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        inside += getattr(value, "__dict__", {}).values()
    for item in inside:
        yield from _arrays_in(item, seen)


def _is_metric(module: nn.Module) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__)


def _attributes(model: nn.Module) -> dict[str, list[Tensor | np.ndarray]]:
    """Find the plain attributes that hold arrays, with those arrays.

    The counts of torchmetrics are left out. A forward pass that read them would meet them as
    constants, and pay for them.
    """
    registered = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    return {
        f"{prefix}.{name}".lstrip("."): arrays
        for prefix, module in model.named_modules()
        if not _is_metric(module)
        for name, value in vars(module).items()
        if (arrays := list(_arrays_in(value, set(registered))))
    }


def _place_of(model: nn.Module, attribute: str) -> tuple[dict[str, Any], str]:
    owner, _, name = attribute.rpartition(".")
    return vars(model.get_submodule(owner)), name


@torch.no_grad()
def _outputs_of_passes(model: nn.Module, x: Tensor) -> list[str]:
    """Name the attributes that a forward pass writes without reading what they held before.

    Such are cached activations, and the weights that the hooks of weight_norm and prune compute.
    """
    if not _attributes(model):
        return []
    trial, before = private_copy(model), {}
    watch = TensorWatch(model_state(trial).values())
    for name, arrays in _attributes(trial).items():
        holder, key = _place_of(trial, name)
        if set(map(id, tensors_in(tree_leaves(holder[key])))) == set(map(id, arrays)):
            # The clones share no memory with a parameter.
            holder[key] = tree_map_only(Tensor, torch.clone, holder[key])
            before[name] = [watch.mark(t, name) for t in tensors_in(tree_leaves(holder[key]))]
    with watch:
        trial(x[:2].clone())
    after = _attributes(trial)
    return [
        name
        for name, tensors in before.items()
        if name not in watch.used and set(map(id, after.get(name, ()))) != set(map(id, tensors))
    ]


def _erase_leftovers(model: nn.Module, outputs: Sequence[str]) -> None:
    """Erase what earlier passes left in these attributes and in metrics, so that none can leak."""
    for name in outputs:
        holder, key = _place_of(model, name)
        holder[key] = tree_map_only(Tensor, torch.zeros_like, holder[key])
    metrics: Iterable[Any] = filter(_is_metric, model.modules())
    for metric in metrics:
        metric.reset()


def _statistics(model: nn.Module) -> dict[str, bool]:
    """Name each running statistic and singular vector, and say whether its layer is frozen."""
    layers = {id(layer) for layer in running_normalisations(model)}
    return singular_vectors(model) | {
        name: bool(weights := list(module.parameters()))
        and not any(weight.requires_grad for weight in weights)
        for prefix, module in model.named_modules()
        if id(module) in layers
        for name, _ in module.named_buffers(prefix)
    }


def _kept(model: nn.Module, others: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Name the registered tensors that keep their values. `others` are attributes and constants.

    A pattern that covers anything fixed is meant for that, and keeps no trainable weight.
    """
    state, statistics, kept, dropped = model_state(model), _statistics(model), set(), set()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for pattern in patterns:
        covered = {name for name in (*state, *others) if is_declared(name, [pattern])}
        trainable = {name for name in covered if name in state and state[name].requires_grad}
        if trainable and trainable != covered:
            # Adapters and heads beside frozen weights are meant to be trained afresh.
            if not covered & frozen:
                dropped |= trainable
            covered -= trainable | {name for name, fixed in statistics.items() if not fixed}
        kept |= covered & state.keys()
    if dropped := dropped - kept:
        log.warning(
            "`independent` also covers trainable parameters, which are initialised afresh: %s. "
            "If they never saw the data, freeze them or name them on their own.",
            first_few(sorted(dropped)),
        )
    # The singular vectors of a trainable weight were trained with it, whatever is declared.
    return kept - {name for name, fixed in singular_vectors(model).items() if not fixed}


@torch.no_grad()
def _watch_forward(model: nn.Module, x: Tensor) -> dict[str, tuple[OutsideTensor, bool]]:
    """Name each tensor that a pass brings in, and say whether it is the same on other inputs.

    Refuses a model that carries anything from one batch to the next.
    """
    trial = private_copy(model)
    watch, passes = TensorWatch(model_state(trial).values()), []
    layers = [""]

    def enter(name: str, *_: Any) -> None:
        layers.append(name)
        watch.layer = name

    def leave(*_: Any) -> None:
        layers.pop()
        watch.layer = layers[-1]

    for name, module in trial.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(functools.partial(enter, name))
            module.register_forward_hook(leave)
    for number in range(2):
        rows = (torch.arange(3, device=x.device) + 3 * number) % len(x)
        batch, start = watch.mark(x[rows], f"batch {number}"), len(watch.outside)
        watch.used.clear()
        with watch:
            trial(batch)
        passes.append([found for found in watch.outside[start:] if not found.is_one_number])
    if "batch 0" in watch.used:
        raise ModelError(
            "The model keeps what it computed from one batch for the next: its state changes in "
            "eval mode, so it learns from the bound's examples outside the KL."
        )
    first, second = ([tensor_digest(found.values) for found in each] for each in passes)
    # One that is met only once is the same object in both passes.
    varies = {
        found.place for found, hashed in zip(passes[1], second, strict=True) if hashed not in first
    }
    counts: Counter[str] = Counter()
    named = {}
    for found in passes[0]:
        name = f"{found.layer}.constant_{counts[found.layer]}".lstrip(".")
        named[name] = found, found.place not in varies
        counts[found.layer] += 1
    return named


def bits_of(values: Tensor) -> int:
    """Return the length of a code for these values."""
    if values.is_floating_point() or values.is_complex():
        return 8 * values.element_size() * len(values)
    # Six bits say how long each number is, and one more gives its sign.
    return 6 + len(values) * (1 + int(values.long().abs().max()).bit_length())


def _is_part_of(found: OutsideTensor, arrays: Sequence[Tensor | np.ndarray]) -> bool:
    """Tell whether its values stand in a row in one of the arrays, or in its transpose."""

    def as_bytes(values: Tensor) -> bytes:
        return values.flatten().contiguous().view(torch.uint8).numpy().tobytes()

    for array in arrays:
        with contextlib.suppress(TypeError, RuntimeError):  # It may be an array of objects.
            values = torch.as_tensor(array).detach().cpu().to(found.values.dtype)
            transposed = values.permute(tuple(reversed(range(values.dim()))))
            forms = values, transposed, all_values(values)
            if any(as_bytes(found.values) in as_bytes(form) for form in forms):
                return True
    return False


def _covering_patterns(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Find a short list for `independent` that covers all these names and keeps no trained weight.

    It names the largest modules in which nothing is trainable or, if those are many, the model's
    own children. A pattern that covers a fixed tensor keeps none of the trainable ones.
    """
    trainable = trainable_names(model)

    def largest_fixed_part(name: str) -> str:
        parts = itertools.accumulate(name.split("."), "{}.{}".format)
        return next(p for p in parts if not any(is_declared(t, [p]) for t in trainable))

    patterns = list(dict.fromkeys(map(largest_fixed_part, names)))
    if len(patterns) > MOST_NAMES_SHOWN:
        return list(dict.fromkeys(name.partition(".")[0] for name in names))
    return patterns


def _refuse_undeclared(
    model: nn.Module, undeclared: Mapping[str, str], independent: Sequence[str]
) -> None:
    """`undeclared` maps each name to a description."""
    if not undeclared:
        return
    patterns = _covering_patterns(model, list(undeclared))
    message = (
        "The model holds frozen parameters, buffers or tensors that may have been learnt from the "
        f"data: {first_few(list(undeclared.values()))}. If they never saw it (a positional "
        "encoding, a backbone trained elsewhere), say so: "
        f"independent={[*independent, *patterns]!r}. Otherwise make them trainable parameters."
    )
    if any(is_declared(name, patterns) for name in _statistics(model)):
        message += (
            " That list covers the statistics of normalisation layers too, which learn from every "
            "batch in training mode, even when the layer is frozen."
        )
    raise ModelError(message)


def _sort_constants(
    attributes: Mapping[str, Sequence[Tensor | np.ndarray]],
    constants: Mapping[str, tuple[OutsideTensor, bool]],
    patterns: Sequence[str],
) -> tuple[Accounts, dict[str, str]]:
    """Sort the constants into those that are declared or paid for, and those that are refused."""
    declared, bits, refused = {}, {}, {}
    arrays = [array for held in attributes.values() for array in held]
    owners = [name.rpartition(".")[0] for name in attributes]

    def described(name: str, remark: str = "") -> str:
        found = constants[name][0]
        return f"{name} ({len(found.values):,} values{remark}, used in {found.place})"

    for name, (found, is_fixed) in constants.items():
        if found.is_parameter:
            raise foreign_parameter_error(f"{len(found.values):,} values")
        if is_declared(name, patterns):
            declared[name] = len(found.values)
        elif not is_fixed:
            # It came back from NumPy. A declared attribute, such as a fitted scaler, explains that.
            if not any(not owner or is_declared(name, [owner]) for owner in owners):
                refused[name] = described(name, " computed outside torch")
        elif not _is_part_of(found, arrays):
            bits[name] = bits_of(found.values)
    while sum(bits.values()) > MOST_BITS_PAID:
        largest = max(bits, key=lambda name: bits[name])
        refused[largest] = described(largest)
        del bits[largest]
    return Accounts(declared, bits), refused


def _held_arrays(model: nn.Module, outputs: Sequence[str]) -> dict[str, list[Tensor | np.ndarray]]:
    return {name: arrays for name, arrays in _attributes(model).items() if name not in outputs}


def constants_nats(model: nn.Module, x: Tensor, independent: Sequence[str]) -> float:
    """Return what the undeclared constants of the model's forward pass cost."""
    attributes = _held_arrays(model, _outputs_of_passes(model, x))
    patterns = with_true_names(model, independent)
    found, refused = _sort_constants(attributes, _watch_forward(model, x), patterns)
    _refuse_undeclared(model, refused, independent)
    return found.nats


def account(model: nn.Module, x: Tensor, independent: Sequence[str]) -> Accounts:
    """Check a private copy whose trainable weights and statistics are about to be overwritten.

    Whatever earlier passes have left in it is erased.
    """
    outputs, patterns = _outputs_of_passes(model, x), with_true_names(model, independent)
    _erase_leftovers(model, outputs)
    state, attributes = model_state(model), _held_arrays(model, outputs)
    constants = _watch_forward(model, x)
    kept = _kept(model, [*attributes, *constants], patterns)
    fixed = {name for name, t in state.items() if not t.requires_grad} - _statistics(model).keys()
    undeclared = [name for name in state if name in fixed and name not in kept]
    undeclared += [name for name in attributes if not is_declared(name, patterns)]
    found, refused = _sort_constants(attributes, constants, patterns)
    _refuse_undeclared(model, {name: name for name in undeclared} | refused, independent)
    refuse_merging(model, x, kept)
    declared = {name: state[name].numel() for name in state if name in kept}
    declared |= {n: sum(math.prod(a.shape) for a in arrays) for n, arrays in attributes.items()}
    return Accounts(declared) | found


def account_for_given(model: nn.Module, x: Tensor) -> Accounts:
    """Check a model that the user declares independent of the data as a whole."""
    _watch_forward(model, x)
    return Accounts({name: tensor.numel() for name, tensor in model_state(model).items()})
