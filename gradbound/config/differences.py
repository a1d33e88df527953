"""The settings in which runs differ, so that two runs of a sweep never read alike."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from gradbound.store.records import RunConfig, flat_settings

# A run's own description names these.
DESCRIBED = ("seed", "prior.variance", "model.depth", "dataset", "model", "posterior")


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return _shown(value[0]) if len(value) == 1 else f"[{','.join(map(_shown, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def differences(settings: Sequence[Mapping[str, object]], kinds: Sequence[Hashable]) -> list[str]:
    """For each of these flat settings, `key=value` where it differs from others of its kind."""
    members = defaultdict(list)
    for kind, flat in zip(kinds, settings, strict=True):
        members[kind].append(flat)

    def differs(key: str, alike: list[Mapping[str, object]]) -> bool:
        # `train=none` says all that there is to say about that run's `train.epochs`.
        group = key.partition(".")[0]
        having = [flat for flat in alike if key == group or flat.get(group) != "none"]
        return len({_shown(flat.get(key)) for flat in having}) > 1

    keys = {
        kind: {key for key in {key for flat in alike for key in flat} if differs(key, alike)}
        for kind, alike in members.items()
    }
    return [
        "".join(f" {key}={_shown(value)}" for key, value in flat.items() if key in keys[kind])
        for kind, flat in zip(kinds, settings, strict=True)
    ]


def told_apart(runs: Sequence[tuple[str, str, RunConfig]]) -> list[str]:
    """From each run's description, profile and config, a description that no other run has."""
    settings = [
        {"profile": profile}
        | {k: v for k, v in flat_settings(config).items() if k not in DESCRIBED}
        for _, profile, config in runs
    ]
    kinds = [re.sub(r" seed=\d+", "", description) for description, _, _ in runs]
    return [run[0] + more for run, more in zip(runs, differences(settings, kinds), strict=True)]
