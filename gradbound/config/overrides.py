"""The command line's key=value pairs, in Hydra's grammar, and the sweep that they span."""

import itertools
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from gradbound.config.composer import Composer, setting_errors
from gradbound.errors import SettingError

PATH_KEYS = ("output_dir", "data_dir", "dataset.path", "model.weights")


@dataclass(frozen=True)
class CommandLine:
    """`points` are the settings of each point of the sweep. `added` keys came with a +."""

    points: list[dict[str, Any]]
    added: set[str]
    for_hydra: list[str]


def _parse(parser: OverridesParser, argument: str) -> Override:
    key, _, value = argument.partition("=")
    is_path = key.lstrip("+") in PATH_KEYS and value[:1] not in ("", "'", '"') and value != "null"
    if is_path and "," not in value and "${" not in value:
        # Hydra's grammar refuses letters such as é, and brackets, outside quotes.
        argument = "{}='{}'".format(key, value.replace("'", "\\'"))
    try:
        with setting_errors():
            return parser.parse_overrides([argument])[0]
    except SettingError as error:
        raise SettingError(f"Cannot read {argument!r} as key=value: {error}") from error


def parse_command_line(arguments: list[str], composer: Composer, multirun: bool) -> CommandLine:
    parser, axes, added, for_hydra = OverridesParser.create(composer.loader), {}, set(), []
    for argument in arguments:
        override = _parse(parser, argument)
        key = override.key_or_group
        if key.startswith(("hydra.sweeper", "hydra/sweeper", "hydra.mode")):
            raise SettingError(f"{key} is not allowed: sweep with -m and comma-separated values.")
        if override.is_hydra_override():
            for_hydra.append(argument)
            continue
        if override.is_delete():
            raise SettingError(
                f"{argument} is not allowed: use {key}=null, or {key}=none for a group."
            )
        if override.is_add() or override.is_force_add():
            added.add(key)
        if not override.is_sweep_override():
            axes[key] = [override.value()]
        elif not multirun:
            raise SettingError(f"{argument} is a sweep: add -m, or quote the value if it is one.")
        elif override.is_discrete_sweep():
            texts = override.sweep_string_iterator()
            axes[key] = [parser.parse_override(f"value={text}").value() for text in texts]
        else:
            raise SettingError(f"{argument} is not allowed: a sweep must list its values.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return CommandLine(points, added, for_hydra)
