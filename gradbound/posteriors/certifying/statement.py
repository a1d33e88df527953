"""A certificate's numbers, and the arithmetic that turns them into a bound. No torch."""

import math
from dataclasses import dataclass

from gradbound.bounds.risk import CATONI_BETAS, INEQUALITIES, monte_carlo_upper
from gradbound.posteriors.certifying.settings import CertifySettings


@dataclass(frozen=True)
class LedgerEntry:
    """A line of the ledger: `delta` is shared equally among e^`log_choices` alternatives."""

    purpose: str
    delta: float
    log_choices: float
    choices: str


def ledger(settings: CertifySettings, log_prior_choices: float) -> tuple[LedgerEntry, LedgerEntry]:
    searched = [f"{settings.choices} searched settings"] if settings.choices > 1 else []
    grids, log_choices = list(searched), math.log(settings.choices) + log_prior_choices
    if log_prior_choices:
        grids.append("the grid of prior scales")
    if settings.inequality == "catoni":
        grids.append(f"{len(CATONI_BETAS)} values of β")
        log_choices += math.log(len(CATONI_BETAS))
    return (
        LedgerEntry("the sample", settings.delta, log_choices, ", ".join(grids)),
        LedgerEntry(
            "the weight draws", settings.delta_mc, math.log(settings.choices), "".join(searched)
        ),
    )


def empirical_upper(settings: CertifySettings, empirical_risk: float, draws: int) -> float:
    return monte_carlo_upper(empirical_risk, draws, settings.delta_mc / settings.choices)


def risk_bound(
    settings: CertifySettings, upper: float, kl: float, n: int, log_prior_choices: float
) -> float:
    """Dividing δ among H priors is the same as adding ln H to the KL, and cannot underflow."""
    inequality = INEQUALITIES[settings.inequality]
    return inequality(upper, kl + log_prior_choices, n, settings.delta / settings.choices)
