"""What a run is filed under: its experiment, profile and reading. None of it changes a number."""

from dataclasses import dataclass, field

from gradbound.checks import FLAG, POSITIVE, TEXT, Checked, one_of, setting


@dataclass(frozen=True)
class Reading(Checked, conf="reading/stated"):
    """The conventions that the report applies. A reading's other settings are in the run."""

    name: str = setting(TEXT)
    inferred: bool = setting(FLAG)
    variance_axis: str = setting(one_of("variance", "std"))
    gradient_norm_divisor: float = setting(POSITIVE)


@dataclass(frozen=True)
class Labels:
    """`reduced` maps each setting that departs from the full protocol to (used, full)."""

    experiment: str = ""
    profile: str = ""
    reading: Reading = field(default_factory=Reading)
    reduced: dict[str, tuple[object, object]] = field(default_factory=dict)
