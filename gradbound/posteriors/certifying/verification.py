"""Checking a saved certificate again from the data. It never yields a new bound."""

import math
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gradbound.bounds.binary_kl import kl_inverse_lower
from gradbound.checks import COUNT
from gradbound.errors import VerificationError
from gradbound.measure.inspection import check_model, private_copy
from gradbound.measure.runtime import isolated, model_state
from gradbound.posteriors.certifying import statement
from gradbound.posteriors.certifying.sample import find_examples, independent_examples
from gradbound.posteriors.gaussian.fresh import natural_std, reinitialise
from gradbound.posteriors.gaussian.monte_carlo import estimate_risk

if TYPE_CHECKING:
    from gradbound.posteriors.certifying.certificate import Certificate


@dataclass(frozen=True)
class Verification:
    """What fresh draws gave. Taking the better of two runs would be an unpaid choice."""

    empirical_risk: float
    empirical_lower: float
    draws: int


def _require_equal(name: str, saved: float, recomputed: float) -> None:
    if not math.isclose(saved, recomputed, rel_tol=1e-9, abs_tol=1e-9):
        raise VerificationError(
            f"The saved {name} is {saved!r}, but it comes out as {recomputed!r}."
        )


def _check_prior(certificate: "Certificate") -> None:
    family, settings, model = (
        certificate.prior_family,
        certificate.settings,
        certificate.posterior.model,
    )
    if not all(family.low <= index <= family.high for index in certificate.prior_indices):
        raise VerificationError("The prior's scale is not on the grid that was paid for.")
    for name, unit in family.unit.items():
        _require_equal(f"prior scale of {name}", unit, settings.scale * natural_std(model, name))
    if settings.prior == "fresh":
        rebuilt = private_copy(model)
        for name, parameter in rebuilt.named_parameters():
            parameter.requires_grad_(name in family.mean)
        reinitialise(rebuilt, settings.centre, settings.independent, certificate.seed)
        for name, tensor in model_state(rebuilt).items():
            if not torch.equal(tensor, model_state(model)[name]):
                raise VerificationError(f"The prior's {name} is not the fresh one of its seed.")


def verify(
    certificate: "Certificate", data: Any, draws: int | None = None, seed: int | None = None
) -> Verification:
    settings, net = certificate.settings, certificate.posterior
    with isolated():
        examples = find_examples(independent_examples(data, net.model), certificate.example_hashes)
        check_model(net.mean_model(), examples)
        _check_prior(certificate)
        kl = net.q.kl(certificate.prior)
        upper = statement.empirical_upper(settings, certificate.empirical_risk, certificate.draws)
        log_choices = certificate.prior_family.log_size
        bound = statement.risk_bound(settings, upper, kl, len(examples), log_choices)
        _require_equal("n", certificate.n, len(examples))
        _require_equal("KL", certificate.kl, kl)
        _require_equal("r⁺", certificate.empirical_upper, upper)
        _require_equal("bound", certificate.risk_bound, bound)
        wanted = certificate.draws if draws is None else COUNT.check("draws", draws)
        seed = secrets.randbits(62) if seed is None else seed
        fresh = estimate_risk(net, examples, wanted, seed, "verification")
    lower = kl_inverse_lower(fresh.risk, math.log(2 / settings.delta_mc) / fresh.draws)
    if lower > certificate.empirical_upper:
        raise VerificationError(
            f"Fresh draws put the empirical risk at {lower:.4g} or more, "
            f"above the saved r⁺ = {certificate.empirical_upper:.4g}."
        )
    return Verification(fresh.risk, lower, fresh.draws)
