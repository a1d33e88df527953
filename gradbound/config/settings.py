"""The settings of training and of the prior, with their allowed values. conf/ explains each one."""

from dataclasses import dataclass

from gradbound.checks import (
    COUNT,
    COVARIANCE,
    FLAG,
    FRACTION,
    MOST_DRAWS,
    MOST_EPOCHS,
    NULL,
    POSITIVE,
    Checked,
    one_of,
    setting,
    whole,
)

PRECISION = one_of("float32", "bfloat16")


@dataclass(frozen=True)
class TrainSettings(Checked, conf="train/sgd"):
    """How the model is trained, and what is measured on the way."""

    epochs: int = setting(whole(0, MOST_EPOCHS))
    batch_size: int = setting(COUNT)
    learning_rate: float = setting(POSITIVE)
    momentum: float = setting(FRACTION)
    precision: str = setting(PRECISION)
    track: int | None = setting(COUNT | NULL)
    track_examples: int | None = setting(whole(2) | NULL)
    track_probes: int | None = setting(whole(2) | NULL)


@dataclass(frozen=True)
class PriorSettings(Checked, conf="prior/gaussian"):
    """How the prior is drawn and probed. The default initialisation has no `variance`."""

    distribution: str = setting(one_of("gaussian", "default_init"))
    variance: float | None = setting(POSITIVE | NULL)
    draws: int = setting(whole(1, MOST_DRAWS))
    examples: int | None = setting(whole(2) | NULL)
    covariance: str | float = setting(COVARIANCE)
    split: str = setting(one_of("test", "train"))
    batchnorm: str = setting(one_of("calibrated", "fresh"))
    calibration_examples: int = setting(whole(2))
    gradients: bool = setting(FLAG)
    compare_full: bool | str = setting(FLAG | one_of("auto"))
