"""From the command line to runs. Later layers win: reading, experiment, profile, command line."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from omegaconf import OmegaConf

from gradbound.checks import refuse_unknown, unknown_key
from gradbound.config.composer import FRAMES, GROUPS, Composer, setting_errors
from gradbound.config.labels import Labels, Reading
from gradbound.config.overrides import CommandLine
from gradbound.config.settings import PriorSettings, TrainSettings
from gradbound.errors import SettingError
from gradbound.pipeline.resolve import KEYS, runs_from
from gradbound.pipeline.run import Run
from gradbound.posteriors.registry import POSTERIORS

log = logging.getLogger(__name__)

Layer = dict[str, Any]
# A key of one of these groups is allowed even where the group is switched off.
GROUP_KEYS = {
    "prior": set(PriorSettings.keys()),
    "train": set(TrainSettings.keys()),
    "posterior": {key for kind in POSTERIORS.values() for key in kind.settings_type.keys()},  # noqa: SIM118
}
NOT_A_REDUCTION = ("lam", "bounds", "device", "output_dir", "data_dir", "prior.variance")
ABSENT = object()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cases(experiment: dict[str, Any]) -> Iterator[Layer]:
    refuse_unknown(experiment, ("shared", "cases"), "experiment.")
    for case in experiment.get("cases") or [{}]:
        fixed = (experiment.get("shared") or {}) | case
        each = fixed.pop("each", {})
        for values in itertools.product(*map(_listed, each.values())):
            yield fixed | dict(zip(each, values, strict=True))


def _profile_layer(profile: dict[str, Any], choices: dict[str, Any]) -> Layer:
    layer: Layer = {}
    for rule in profile.get("rules") or []:
        refuse_unknown(rule, ("when", "set"), "profile.rules.")
        refuse_unknown(rule.get("when", {}), choices, "profile.rules.when.")
        if all(choices[key] in _listed(names) for key, names in rule.get("when", {}).items()):
            layer |= rule["set"]
    return layer


def _groups(layer: Layer) -> Layer:
    return {key: value for key, value in layer.items() if key in GROUPS}


def _lookup(config: dict[str, Any], key: str) -> Any:
    for part in key.split("."):
        if not isinstance(config, dict) or part not in config:
            return ABSENT
        config = config[part]
    return config


def _assign(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(config.get(part), dict):
            config[part] = {}
        config = config[part]
    config[last] = value


class Expander:
    def __init__(self, composer: Composer, command: CommandLine, gpus_elsewhere: bool) -> None:
        self.composer, self.command, self.gpus_elsewhere = composer, command, gpus_elsewhere
        self._applied: set[str] = set()
        self._refused: dict[str, SettingError] = {}

    def runs(self) -> list[Run]:
        """Every setting of every run is checked before any is returned."""
        default_profile = "paper" if self.gpus_elsewhere or torch.cuda.is_available() else "cpu"
        if "profile" not in self.command.points[0]:
            reason = "the full protocol" if default_profile == "paper" else "no CUDA device found"
            log.info("profile=%s (%s)", default_profile, reason)
        points = [{"profile": default_profile} | point for point in self.command.points]
        runs = [run for point in points for run in self._point(point)]
        for key, error in self._refused.items():
            if key not in self._applied:
                raise error
        if not runs:
            raise SettingError("Nothing to run: the reading skips this, or every stage is none.")
        return runs

    def _point(self, point: Layer) -> Iterator[Run]:
        frames = {key: point[key] for key in FRAMES if point.get(key) is not None}
        base, chosen = self.composer.compose(frames)
        typed = {key: value for key, value in point.items() if key not in FRAMES}
        for key in [key for key in typed if key.split(".")[0] in FRAMES]:
            _assign(base, key, typed.pop(key))
        reading, experiment = base["reading"], base.get("experiment")
        conventions = reading.pop("set", None) or {}
        if chosen["experiment"] in (reading.pop("skips", None) or []):
            return
        reading = Reading.from_mapping(reading | {"name": chosen["reading"]}, "reading.")
        labels = Labels(chosen["experiment"] or "", chosen["profile"], reading)
        # An experiment without cases is ordinary Hydra: it has already changed the config.
        plain = {} if experiment else {k: v for k, v in frames.items() if k == "experiment"}
        for case in _cases(experiment or {}):
            protocol = conventions | case
            before_profile = chosen | _groups(protocol) | _groups(typed)
            profile = _profile_layer(base["profile"], before_profile)
            yield from self._case(plain, chosen, protocol, profile, typed, labels, bool(experiment))

    def _case(
        self,
        plain: Layer,
        defaults: Layer,
        protocol: Layer,
        profile: Layer,
        typed: Layer,
        labels: Labels,
        has_protocol: bool,
    ) -> Iterator[Run]:
        groups = _groups(protocol) | _groups(profile) | _groups(typed)
        config, chosen = self.composer.compose(plain | groups)
        config = {key: value for key, value in config.items() if key not in FRAMES}
        for key, value in protocol.items():
            # The case's model.depth means nothing to a model that the user has swapped in.
            swapped = key.split(".")[0] in _groups(profile) | _groups(typed)
            if not swapped or _lookup(config, key) is not ABSENT:
                self._apply(config, key, value, may_add=False)
        full = {key: _lookup(config, key) for key in (*profile, *typed, "prior.variance")}
        full |= {group: protocol.get(group, defaults[group]) for group in GROUPS}
        for key, value in profile.items():
            if key not in GROUPS and _lookup(config, key) is not ABSENT:
                _assign(config, key, value)
        for key, value in typed.items():
            self._apply(config, key, value, may_add=key in self.command.added)
        with setting_errors():
            resolved: Any = OmegaConf.to_container(
                OmegaConf.create(config), resolve=True, throw_on_missing=True
            )
        # Outside an experiment, what the user types is the protocol. Seeds are reported apart.
        changed = {*profile, *typed} if has_protocol else set(profile) - set(typed)
        changed -= {*NOT_A_REDUCTION, *({"seed"} & set(typed))}
        used = {key: chosen[key] if key in GROUPS else _lookup(resolved, key) for key in changed}
        reduced = {
            key: (value, None if full[key] is ABSENT else full[key])
            for key, value in used.items()
            if value is not ABSENT and value != full[key]
        }
        for run in runs_from(resolved, labels, self.gpus_elsewhere):
            idle = tuple(f"{group}." for group in GROUPS if getattr(run, group) is None)
            departures = {key: pair for key, pair in reduced.items() if not key.startswith(idle)}
            variance = run.prior and run.prior.variance
            if has_protocol and variance and variance not in _listed(full["prior.variance"]):
                departures["prior.variance"] = (variance, _listed(full["prior.variance"]))
            yield replace(run, labels=replace(labels, reduced=departures))

    def _apply(self, config: dict[str, Any], key: str, value: Any, may_add: bool) -> None:
        """A key may be absent from some runs of a sweep, but not from all."""
        group, _, rest = key.partition(".")
        if key in GROUPS:
            return
        section = config.get(group) if rest else None
        takes_arguments = isinstance(section, dict) and (
            section.get("source") == "custom"
            or not str(section.get("_target_", "gradbound.")).startswith("gradbound.")
            or key == "model.weights"
        )
        switched_off = isinstance(section, dict) and section.get("name") == "none"
        if _lookup(config, key) is not ABSENT or takes_arguments or (may_add and not switched_off):
            _assign(config, key, value)
        elif not (switched_off and rest in GROUP_KEYS[group]):
            known = (
                GROUP_KEYS[group] if switched_off else section if isinstance(section, dict) else ()
            )
            error = (
                unknown_key(rest, known, f"{group}.") if known else unknown_key(key, KEYS + FRAMES)
            )
            self._refused.setdefault(key, error)
            return
        self._applied.add(key)
