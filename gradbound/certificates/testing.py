"""Testing a certificate on held-out examples, which give a second bound or refute the first."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from gradbound.adapt.sample import Sample
from gradbound.certificates import statement
from gradbound.certificates.counting import Predictions, duplicates
from gradbound.certificates.held_out import HeldOutBound
from gradbound.certificates.record import CertificateRecord, random_part
from gradbound.errors import VerificationError
from gradbound.gaussian.monte_carlo import estimate_risk
from gradbound.gaussian.net import StochasticNet
from gradbound.safeguards.near_copies import share_of_near_copies
from gradbound.safeguards.repeats import has_copies

Record = TypeVar("Record", bound=CertificateRecord)


def _is_new(certificate: CertificateRecord, sample: Sample, held_out: Sample) -> bool:
    """Tell whether the held-out examples are an independent sample that shaped nothing."""
    if certificate.posterior.standardisation:
        return False
    if certificate.settings.natural_repeats:
        return True
    used = certificate.input_hashes
    if used is None or np.isin(held_out.input_hashes, used).any() or has_copies(held_out):
        return False
    return not share_of_near_copies(held_out, sample)


def against_held_out(
    certificate: Record, sample: Sample, held_out: Sample, again: bool = False
) -> Record:
    """Add the held-out error and its test-set bound, or raise if that error refutes the bound.

    `again` says that those which it holds already are of these examples, and must be borne out.
    """
    net, settings, n = certificate.posterior, certificate.settings, held_out.n
    network, examples = random_part(net.model, list(net.q.mean), held_out)
    saved, delta = certificate.held_out_error if again else None, settings.delta + settings.delta_mc
    own = certificate.test_set_bound if again else None
    if certificate.drawn:
        found = Predictions.of(network, examples, certificate.drawn.weights)
        beside = HeldOutBound.of(found, held_out, delta, settings.choices, settings.natural_repeats)
        error, terms = beside.empirical_risk, n
        if saved is not None:
            found.confirm(saved * n, own.classes if own else ())
    else:
        wanted, stochastic = min(len(examples), certificate.draws), StochasticNet(network, net.q)
        estimate = estimate_risk(stochastic, examples, wanted, certificate.seed, "test")
        error, terms, grouped = estimate.risk, min(n, estimate.draws), held_out.ids is not None
        errors = error * n if grouped else round(error * n)
        discounted = duplicates(held_out, settings.natural_repeats)[0]
        beside = HeldOutBound(1.0, errors, n, delta, discounted=discounted, grouped=grouped)
        if saved is not None:
            statement.refuse_other_rate(saved, error, terms)
    statement.refuse_contradicted(certificate.risk_bound, error, terms)
    if prior_bound := certificate.prior_test_set_bound:
        prior_error = Predictions.of(network, examples).errors / n
        # It is so tight that at its own δ it would fail honest runs.
        widened = prior_bound.at(statement.FALSE_ALARM, settings.choices).risk_bound
        statement.refuse_contradicted(widened, prior_error, n, "prior's test-set bound")
    # The test-set bound needs a draw of its own for each example.
    applies = terms == n and _is_new(certificate, sample, held_out)
    if own and not (applies and (beside.n, beside.discounted) == (own.n, own.discounted)):
        raise VerificationError("The saved test-set bound does not apply to the test split.")
    tested = replace(certificate, held_out_error=error, test_set_bound=beside if applies else None)
    return tested.restated()
