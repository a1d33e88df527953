"""The paper's printed values beside ours, and the one rule that gives a verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from gradbound.report.study import Cell, Study

TOLERANCE = 0.2
RULE = (
    f"A number agrees if the mean over seeds is within {TOLERANCE:.0%} of the printed value, or "
    "within half a unit of its last printed digit. An upper limit gets the same allowance, two of "
    "our own numbers are comparable within the same share, and an ordering must hold exactly for "
    "the means. A run with fewer draws, examples or seeds tests a claim; one with another model, "
    "data set or training does not."
)
REPRODUCED, NOT_REPRODUCED, NOT_TESTED = (
    "reproduced",
    "not reproduced",
    "not tested at this profile",
)


@functools.cache
def _paper() -> dict[str, Any]:
    return dict(yaml.safe_load(Path(__file__).with_name("paper.yaml").read_text("utf-8")))


def printed(*path: Any) -> Any:
    """The entry at this path of paper.yaml, or None."""
    entry: Any = _paper()
    for key in path:
        entry = entry.get(key) if isinstance(entry, dict) else None
    return entry


def _value_and_allowance(text: str) -> tuple[float, float]:
    value = Decimal(text.split("±")[0])
    half_digit = 10.0 ** int(value.as_tuple().exponent) / 2
    return float(value), max(TOLERANCE * float(value), half_digit)


def agrees(measured: float, text: str) -> bool:
    value, allowance = _value_and_allowance(text)
    return abs(measured - value) <= allowance


def at_most(measured: float, text: str) -> bool:
    return measured <= sum(_value_and_allowance(text))


def comparable(log10_measured: float, log10_reference: float) -> bool:
    difference = log10_measured - log10_reference
    return math.log10(1 - TOLERANCE) <= difference <= math.log10(1 + TOLERANCE)


@dataclass(frozen=True)
class Finding:
    """What one reading says of a claim, and the runs that say it."""

    text: str
    holds: bool
    cells: Sequence[Cell]

    @property
    def is_a_test(self) -> bool:
        return all(cell.follows_protocol for cell in self.cells)


@dataclass(frozen=True)
class Claim:
    section: str
    claim: str
    paper: str
    findings: dict[str, Finding | None]
    kind: str = ""
    note: str = ""


def verdict(claim: Claim, study: Study) -> str:
    tests = {name: f for name, f in claim.findings.items() if f is not None and f.is_a_test}
    holding = [name for name, finding in tests.items() if finding.holds]
    if any(not study.conventions[name]["inferred"] for name in holding):
        return REPRODUCED
    if holding:
        return f"only under {', '.join(holding)}"
    return NOT_REPRODUCED if tests else NOT_TESTED
