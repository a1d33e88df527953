"""The settings of each measurement, with their allowed values. conf/ explains each one."""

from dataclasses import dataclass

from gradbound.checks import (
    COUNT,
    COVARIANCE,
    FLAG,
    FRACTION,
    NULL,
    POSITIVE,
    PROBABILITY,
    TEXT,
    Checked,
    one_of,
    setting,
    some,
    whole,
)
from gradbound.errors import SettingError

PRECISION = one_of("float32", "bfloat16")


@dataclass(frozen=True)
class TrainSettings(Checked):
    epochs: int = setting(50, COUNT)
    batch_size: int = setting(128, COUNT)
    learning_rate: float = setting(0.01, POSITIVE)
    momentum: float = setting(0.9, FRACTION)
    precision: str = setting("float32", PRECISION)
    track: int | None = setting(None, COUNT | NULL)
    track_examples: int | None = setting(10_000, whole(2) | NULL)
    track_probes: int | None = setting(1000, whole(2) | NULL)


@dataclass(frozen=True)
class PriorSettings(Checked):
    """The variance is kept apart, as several variances share one draw."""

    distribution: str = setting("gaussian", one_of("gaussian", "default_init"))
    draws: int = setting(256, COUNT)
    examples: int | None = setting(10_000, whole(2) | NULL)
    covariance: str | float = setting("diagonal", COVARIANCE)
    split: str = setting("test", one_of("test", "train"))
    batchnorm: str = setting("calibrated", one_of("calibrated", "fresh"))
    calibration_examples: int = setting(256, whole(2))
    gradients: bool = setting(True, FLAG)
    compare_full: bool | str = setting("auto", FLAG | one_of("auto"))


@dataclass(frozen=True)
class IsotropicSettings(Checked):
    draws: int = setting(100, whole(2))
    examples: int | None = setting(None, whole(2) | NULL)


@dataclass(frozen=True)
class FitSettings(Checked):
    """Adam on a diagonal Gaussian. The learning rate is in units of the prior's std."""

    epochs: int | None = setting(None, whole(0) | NULL)
    batch_size: int = setting(250, COUNT)
    learning_rate: float = setting(0.03, POSITIVE)
    warmup: float = setting(0.2, FRACTION)


@dataclass(frozen=True)
class DziugaiteRoySettings(FitSettings):
    draws: int = setting(150_000, COUNT)
    delta_mc: float = setting(0.01, PROBABILITY)


@dataclass(frozen=True)
class GradientSettings(FitSettings):
    centre: str = setting("zero", one_of("initialisation", "zero"))
    covariance: str | float = setting("full", COVARIANCE)
    split: str = setting("test", one_of("test", "train"))
    draws: int = setting(32, whole(2))
    independent: tuple[str, ...] = setting((), some(TEXT, at_least=0))


@dataclass(frozen=True)
class CertifySettings(FitSettings):
    prior: str = setting("fresh", one_of("fresh", "learnt", "independent"))
    centre: str = setting("initialisation", one_of("initialisation", "zero"))
    prior_scale: float | None = setting(None, POSITIVE | NULL)
    tune_scale: str | None = setting(None, one_of("layer", "global", "none") | NULL)
    independent: tuple[str, ...] = setting((), some(TEXT, at_least=0))
    prior_share: float = setting(0.5, PROBABILITY)
    prior_epochs: int | None = setting(None, COUNT | NULL)
    prior_learning_rate: float = setting(0.005, POSITIVE)
    augment: tuple[str, ...] = setting((), some(one_of("shift", "flip"), at_least=0))
    inequality: str = setting("kl", one_of("kl", "mcallester", "catoni"))
    sharpness: float = setting(8.0, POSITIVE)
    delta: float = setting(0.025, PROBABILITY)
    delta_mc: float = setting(0.01, PROBABILITY)
    choices: int = setting(1, COUNT)
    draws: int | None = setting(None, COUNT | NULL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta + self.delta_mc >= 1:
            raise SettingError("delta + delta_mc is not allowed to reach 1: no confidence is left.")

    @property
    def scale(self) -> float:
        """The middle of the grid of prior stds, in units of 1/√fan-in."""
        return self.prior_scale or (1.0 if self.prior == "fresh" else 0.1)

    @property
    def tuning(self) -> str:
        """A prior that starts near a solution gains too little from a scale for each layer."""
        return self.tune_scale or ("layer" if self.prior == "fresh" else "global")


PosteriorSettings = IsotropicSettings | DziugaiteRoySettings | GradientSettings | CertifySettings
POSTERIORS: dict[str, type[Checked]] = {
    "isotropic": IsotropicSettings,
    "dziugaite_roy": DziugaiteRoySettings,
    "gradient": GradientSettings,
    "certificate": CertifySettings,
}
