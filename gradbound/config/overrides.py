"""The command line's key=value pairs, in Hydra's grammar, and the sweep that they span."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep, ValueType

from gradbound.config.composer import Composer, setting_errors
from gradbound.config.keys import Layer, as_layer
from gradbound.config.text_settings import keep_texts_in_override
from gradbound.errors import SettingError

# Every run is checked and planned before the first one starts.
MOST_RUNS = 100_000

# The values that one argument takes in turn.
Axis = list[Layer]


@dataclass(frozen=True)
class CommandLine:
    """A sweep is the product of its `axes`. `added` keys came with a +. `overrides` is as typed."""

    multirun: bool
    axes: dict[tuple[str, ...], Axis] = field(default_factory=dict)
    added: set[str] = field(default_factory=set)
    overrides: list[Override] = field(default_factory=list)


def points(axes: Sequence[Axis]) -> Iterator[Layer]:
    """Every combination of one value of each axis."""
    for layers in itertools.product(*axes):
        yield {key: value for layer in layers for key, value in layer.items()}


def refuse_large_sweep(runs: float, what: str) -> None:
    """Call it with the count before making that many of anything."""
    if runs > MOST_RUNS:
        raise SettingError(
            f"{what} gives {runs:,.0f} runs, and the limit for one command is {MOST_RUNS:,}. "
            "Split it into several commands with the same output_dir."
        )


def split_off_hydra(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments that configure Hydra itself, ready for it, and the others."""
    for_hydra, others = [], []
    for argument in arguments:
        key = argument.partition("=")[0].lstrip("+~")
        if key.startswith(("hydra.sweeper", "hydra/sweeper")):
            raise SettingError(f"{key} is not allowed: sweep with -m and comma-separated values.")
        if key.startswith(("hydra.", "hydra/")):
            for_hydra.append(keep_texts_in_override(argument))
        else:
            others.append(argument)
    return for_hydra, others


def _values(override: Override, multirun: bool) -> list[object]:
    argument = override.input_line
    if not override.is_sweep_override():
        return [override.value()]
    if not multirun:
        raise SettingError(f"{argument} is a sweep: add -m, or quote the value if it is one.")
    if not override.is_discrete_sweep():
        raise SettingError(f"{argument} is not allowed: a sweep must list its values.")
    if isinstance(span := override.value(), RangeSweep):
        if not span.step:
            raise SettingError(f"{argument} is not allowed: the step must not be 0.")
        refuse_large_sweep(((span.stop or 0) - (span.start or 0)) / span.step, str(argument))
    members = override.sweep_iterator()
    return [replace(override, value_type=ValueType.ELEMENT, _value=m).value() for m in members]


def parse_command_line(arguments: Sequence[str], composer: Composer, multirun: bool) -> CommandLine:
    """A later argument replaces an earlier one of the same key, and with it its sweep."""
    parser, line = OverridesParser.create(composer.hydra.config_loader), CommandLine(multirun)
    for argument in arguments:
        try:
            with setting_errors():
                parsed = parser.parse_overrides([keep_texts_in_override(argument)])[0]
        except SettingError as error:
            raise SettingError(f"Cannot read {argument!r} as key=value: {error}") from error
        override, key = replace(parsed, input_line=argument), parsed.key_or_group
        if override.is_delete():
            raise SettingError(
                f"{argument} is not allowed: use {key}=null, or {key}=none for a group."
            )
        if override.package is not None:
            raise SettingError(f"{argument} is not allowed: choose packages in a defaults list.")
        axis = [as_layer({key: value}) for value in _values(override, multirun)]
        keys = tuple(sorted({name for layer in axis for name in layer}))
        if override.is_add() or override.is_force_add():
            line.added.update(keys)
        line.axes.pop(keys, None)
        line.axes[keys] = axis
        line.overrides.append(override)
    return line
