"""A run: one model, data set, seed and prior variance, with every setting checked."""

import logging
import math
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradbound.bounds.complexity import COMPLEXITIES
from gradbound.checks import (
    FLAG,
    NULL,
    POSITIVE,
    PROBABILITY,
    SEED,
    TEXT,
    Checked,
    Rule,
    one_of,
    refuse_unknown,
    setting,
    some,
)
from gradbound.config.settings import POSTERIORS, PosteriorSettings, PriorSettings, TrainSettings
from gradbound.data.sources import check_options
from gradbound.errors import SettingError
from gradbound.models.spec import ModelSpec

log = logging.getLogger(__name__)

KEYS = (
    *("dataset", "model", "prior", "train", "posterior"),
    *("seed", "lam", "delta", "loss", "bounds", "device", "output_dir", "data_dir"),
)
LAM = some(POSITIVE | one_of("m", "sqrt_m", "grid"))
BOUNDS = some(one_of(*COMPLEXITIES, "germain")) | NULL
DEVICE = Rule(
    "auto, cpu, cuda or cuda:N",
    lambda value: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value))),
)
FOLDER = TEXT | Rule("a path", lambda value: type(value) is int, str) | NULL
USUAL_DELTA = 0.01
GRID_SIZE = 25
NEED_SGD = ("isotropic", "dziugaite_roy")
CERTIFYING = ("dziugaite_roy", "certificate")


@dataclass(frozen=True)
class Reading(Checked):
    """The conventions that the report applies. A reading's other settings are in the run."""

    name: str = setting("stated", TEXT)
    inferred: bool = setting(False, FLAG)
    variance_axis: str = setting("variance", one_of("variance", "std"))
    gradient_norm_divisor: float = setting(1.0, POSITIVE)


@dataclass(frozen=True)
class Labels:
    """`reduced` maps each setting that departs from the full protocol to (used, full)."""

    experiment: str = ""
    profile: str = ""
    reading: Reading = field(default_factory=Reading)
    reduced: dict[str, tuple[Any, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class DataSpec:
    name: str
    source: str
    standardise: bool
    options: dict[str, Any]

    @classmethod
    def from_mapping(cls, values: dict[str, Any], certifying: bool) -> "DataSpec":
        options = dict(values)
        source = options.pop("source", "custom")
        name = str(options.pop("name", source))
        standardise = FLAG.check("dataset.standardise", options.pop("standardise", False))
        if certifying and options.get("stratify"):
            raise SettingError("dataset.stratify=true is not allowed for a certificate: not i.i.d.")
        if source in ("npz", "folder", "custom") and options.get("stratify") is None:
            options["stratify"] = not certifying
        return cls(name, source, standardise, check_options(source, options))


@dataclass(frozen=True)
class Run:
    labels: Labels
    dataset: DataSpec
    model: ModelSpec
    prior: PriorSettings | None
    variance: float | None
    train: TrainSettings | None
    posterior_name: str
    posterior: PosteriorSettings | None
    seed: int
    lam: tuple[float | str, ...]
    delta: float
    loss: str
    bounds: tuple[str, ...] | None
    device: str
    output_dir: Path
    data_dir: Path

    def lambdas(self, m: int) -> list[float]:
        grid = np.geomspace(1, m, GRID_SIZE).tolist()
        grid[GRID_SIZE // 2] = math.sqrt(m)
        named = {"m": [float(m)], "sqrt_m": [math.sqrt(m)], "grid": grid}
        return sorted(
            {v for lam in self.lam for v in (named[lam] if isinstance(lam, str) else [lam])}
        )

    def config(self) -> dict[str, Any]:
        """The resolved settings that decide the numbers, λ apart."""
        return {
            "dataset": asdict(self.dataset),
            "model": asdict(self.model),
            "prior": self.prior and asdict(self.prior) | {"variance": self.variance},
            "train": self.train and asdict(self.train),
            "posterior": self.posterior and asdict(self.posterior) | {"name": self.posterior_name},
            "seed": self.seed,
            "delta": self.delta,
            "loss": self.loss,
        }

    def describe(self) -> str:
        depth = self.model.arguments.get("depth")
        parts = [
            self.labels.experiment,
            self.labels.reading.name,
            self.dataset.name,
            self.model.name + (f" depth={depth}" if depth else ""),
            f"variance={self.variance:g}" if self.variance else "",
            f"posterior={self.posterior_name}" if self.posterior else "",
            f"seed={self.seed}",
        ]
        return " ".join(filter(None, parts))


def default_data_dir() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GRADBOUND_DATA") or cache / "gradbound")


def checked_device(device: Any) -> str:
    if DEVICE.check("device", device) == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device != "cpu" and int(device.partition(":")[2] or 0) >= count:
        raise SettingError(f"device={device} is not allowed: {count} GPUs found. Use cpu or auto.")
    return str(device)


def _section(config: dict[str, Any], key: str) -> tuple[str, dict[str, Any] | None]:
    values = dict(config[key] or {"name": "none"})
    name = values.pop("name", key)
    return name, None if name == "none" else values


def runs_from(config: dict[str, Any], labels: Labels, gpus_elsewhere: bool = False) -> list[Run]:
    """One run for each seed and variance. With `gpus_elsewhere`, the job checks its own device."""
    refuse_unknown(config, KEYS)
    (_, prior_values), (_, train_values) = _section(config, "prior"), _section(config, "train")
    train = None if train_values is None else TrainSettings.from_mapping(train_values, "train.")
    prior, variances = None, (None,)
    if prior_values is not None:
        variances = some(POSITIVE).check("prior.variance", prior_values.pop("variance", None))
        refuse_unknown(prior_values, [*PriorSettings.keys(), "variance"], "prior.")
        prior = PriorSettings.from_mapping(prior_values, "prior.")
        variances = variances if prior.distribution == "gaussian" else (None,)
    (name, values), posterior = _section(config, "posterior"), None
    if values is not None:
        kind = POSTERIORS[one_of(*POSTERIORS).check("posterior.name", name)]
        posterior = kind.from_mapping(values, "posterior.")
    if (name in NEED_SGD and train is None) or (name == "isotropic" and variances == (None,)):
        name, posterior = "none", None
    if name == "certificate" and prior is None and config["delta"] != USUAL_DELTA:
        log.warning("delta has no effect on a certificate, which takes posterior.delta.")
    common = {
        "labels": labels,
        "dataset": DataSpec.from_mapping(config["dataset"], certifying=name in CERTIFYING),
        "model": ModelSpec.from_mapping(config["model"]),
        "prior": prior,
        "train": train,
        "posterior_name": name,
        "posterior": posterior,
        "lam": LAM.check("lam", config["lam"]),
        "delta": PROBABILITY.check("delta", config["delta"]),
        "loss": one_of("nll", "hinge").check("loss", config["loss"]),
        "bounds": BOUNDS.check("bounds", config["bounds"]),
        "device": DEVICE.check("device", config["device"])
        if gpus_elsewhere
        else checked_device(config["device"]),
    }
    defaults = {"output_dir": Path("outputs") / labels.profile, "data_dir": default_data_dir()}
    for key, default in defaults.items():
        common[key] = Path(FOLDER.check(key, config[key]) or default).expanduser().absolute()
    seeds = some(SEED).check("seed", config["seed"])
    if not (prior or train or posterior):
        return []
    return [Run(seed=seed, variance=v, **common) for seed in seeds for v in variances]
