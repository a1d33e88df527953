"""Checking a saved certificate again from the data. That never yields a new bound."""

import contextlib
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradbound.adapt.copying import private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.sample import Sample, group_ids, in_order
from gradbound.adapt.user_data import Stream, stream_for
from gradbound.bounds.binary_kl import kl_inverse_lower
from gradbound.certificates.counting import Predictions, baseline_error
from gradbound.certificates.held_out import HeldOutBound
from gradbound.certificates.one_network import draw_network, mean_network
from gradbound.certificates.record import CertificateRecord, random_part
from gradbound.certificates.statement import FALSE_ALARM, require_equal
from gradbound.certificates.testing import against_held_out
from gradbound.checks import COUNT
from gradbound.errors import DataError, VerificationError
from gradbound.gaussian.fresh import reinitialise
from gradbound.gaussian.monte_carlo import FEWEST_DRAWS, estimate_risk
from gradbound.gaussian.net import StochasticNet
from gradbound.runtime import isolated, model_state
from gradbound.safeguards.constants import constants_nats, is_declared, with_true_names
from gradbound.safeguards.repeats import are_few, has_copies, repeated
from gradbound.safeguards.task import Needs, Task
from gradbound.safeguards.validation import validate

OF_HELD_OUT = ("held_out_error", "test_set_bound")


@dataclass(frozen=True)
class Verification:
    """The error that was found again. Taking the better of two runs would be an unpaid choice.

    `unchecked` names the saved numbers that need held-out data, if none was given.
    """

    empirical_risk: float
    empirical_lower: float
    draws: int
    unchecked: tuple[str, ...] = ()


def scaled(net: StochasticNet, batches: Iterable[Examples]) -> Iterable[Examples]:
    """Return raw examples as the net's model takes them."""
    if not (scale := net.standardisation):
        return batches
    return Stream(lambda: (replace(batch, x=scale(batch.x)) for batch in batches))


def selected(
    forms: Iterable[Iterable[Examples]],
    ids: np.ndarray | None,
    hashes: np.ndarray,
    with_labels: bool = True,
) -> Sample:
    """Find the units with these hashes, in the first form of the data that has them all."""
    fewest_missing = len(hashes)
    for batches in forms:
        sample, wanted, found = Sample(batches, ids), Counter(hashes.tolist()), []
        for unit, value in enumerate(sample.unit_hashes(with_labels).tolist()):
            if wanted[value]:
                wanted[value] -= 1
                found.append(unit)
        if not wanted.total():
            return sample.part(np.array(found))
        fewest_missing = min(fewest_missing, wanted.total())
    units = "examples" if ids is None else "groups"
    raise VerificationError(
        f"{fewest_missing:,} of the certificate's {len(hashes):,} {units} are not in this data. "
        "It must be the same data, with the same preprocessing and the same groups."
    )


@contextlib.contextmanager
def refusals_refute() -> Iterator[None]:
    """Data that the safeguards refuse does not bear a saved bound out."""
    try:
        yield
    except DataError as error:
        raise VerificationError(str(error)) from error


def _check_prior(certificate: CertificateRecord, x: Tensor) -> None:
    family, settings = certificate.prior_family, certificate.settings
    model = certificate.posterior.model
    rebuilt, accounts = private_copy(model), certificate.accounts
    for name, parameter in rebuilt.named_parameters():
        parameter.requires_grad_(name in family.mean)
    paid = settings.priors_around(rebuilt)
    on_grid = all(paid.low <= index <= paid.high for index in certificate.prior_indices)
    grid = [(f.groups, f.step, f.low, f.high) for f in (family, paid)]
    if not on_grid or grid[0] != grid[1]:
        raise VerificationError("The prior's scale is not on the grid that was paid for.")
    for name, unit in family.unit.items():
        require_equal(f"prior scale of {name}", unit, paid.unit[name])
    if settings.prior == "independent":
        return
    if constants_nats(model, x, settings.independent) > accounts.nats:
        raise VerificationError("The model uses constants that the certificate did not pay for.")
    if settings.prior == "fresh":
        patterns = with_true_names(model, settings.independent)
        kept = {name for name in model_state(model) if is_declared(name, patterns)}
        kept &= accounts.declared.keys()
        reinitialise(rebuilt, settings.centre, kept, certificate.seed)
        saved = model_state(model)
        for name, tensor in model_state(rebuilt).items():
            if not torch.equal(tensor, saved[name]):
                raise VerificationError(f"The prior's {name} is not the fresh one of its seed.")


def _check_divergence(certificate: CertificateRecord) -> None:
    q, prior, saved = certificate.posterior.q, certificate.prior, certificate.drawn
    require_equal("KL", certificate.kl, q.kl(prior))
    if certificate.settings.deterministic != (saved is not None):
        raise VerificationError("The saved settings and the saved network do not belong together.")
    if saved is None:
        return
    if certificate.settings.is_held_out:
        drawn = mean_network(prior)
    else:
        drawn = draw_network(q, prior, certificate.seed, saved.number)
    same = all(torch.equal(weight, saved.weights[name]) for name, weight in drawn.weights.items())
    if not (same and 0 <= saved.number < certificate.settings.candidates):
        raise VerificationError("The network is not one of the draws that were paid for.")
    require_equal("ln(q/p)", saved.log_ratio, drawn.log_ratio)


def _check_duplicates(certificate: CertificateRecord, sample: Sample) -> None:
    repeats, discounted = certificate.repeats, certificate.discounted
    if (found := repeated(sample.unit_hashes()).sum()) > repeats and has_copies(sample):
        raise VerificationError(f"{found:,} examples repeat, more than it states.")
    if discounted or (are_few(repeats, sample.n) and not certificate.settings.natural_repeats):
        require_equal("number of duplicates taken off n", discounted, max(0, repeats))
    if of_prior := certificate.prior_test_set_bound:
        kept = of_prior.n - of_prior.discounted
        require_equal("n of the prior's test-set bound", kept, sample.n - discounted)
    for classes in filter(None, (certificate.classes, of_prior.classes if of_prior else ())):
        copies = [count.discounted for count in classes]
        if sum(copies) < discounted:
            raise VerificationError("The classes' bounds do not allow for the duplicates.")


def _check_arithmetic(certificate: CertificateRecord) -> None:
    again = certificate.restated()
    require_equal("r⁺", certificate.empirical_upper, again.empirical_upper)
    require_equal("bound", certificate.risk_bound, again.risk_bound)
    for name in ("prior_test_set_bound", "test_set_bound"):
        if saved := getattr(certificate, name):
            require_same_bound(saved, getattr(again, name))
    if own := certificate.test_set_bound:
        require_equal("held-out error", certificate.held_out_error or 0, own.empirical_risk)


def require_same_bound(saved: HeldOutBound, again: HeldOutBound) -> None:
    """Raise unless a saved test-set bound, and each class's, follows from its counts."""
    bounds = [(bound.delta, bound.risk_bound, *bound.per_class) for bound in (saved, again)]
    for pair in zip(*bounds, strict=True):
        require_equal("test-set bound", *pair)


def _check_errors(
    certificate: CertificateRecord, sample: Sample, draws: int, seed: int | None
) -> Verification:
    net = certificate.posterior
    network, examples = random_part(net.model, list(net.q.mean), sample)
    if certificate.baseline_error is not None:
        require_equal("error of guessing", certificate.baseline_error, baseline_error(examples))
    if of_prior := certificate.prior_test_set_bound:
        require_equal("unit of the prior's test-set bound", of_prior.grouped, certificate.grouped)
        Predictions.of(network, examples).confirm(of_prior.errors, of_prior.classes)
    if drawn := certificate.drawn:
        found = Predictions.of(network, examples, drawn.weights)
        found.confirm(certificate.empirical_risk * found.n, certificate.classes)
        return Verification(found.errors / found.n, found.errors / found.n, 1)
    require_equal("number of classes with a bound", len(certificate.classes), 0)
    seed = secrets.randbits(62) if seed is None else seed
    fresh = estimate_risk(StochasticNet(network, net.q), examples, draws, seed, "verification")
    false_alarm = max(certificate.settings.delta_mc, FALSE_ALARM)
    lower = kl_inverse_lower(fresh.risk, math.log(2 / false_alarm) / fresh.draws)
    if lower > certificate.empirical_upper:
        raise VerificationError(
            f"Fresh draws put the empirical risk at {lower:.4g} or more, "
            f"above the saved r⁺ = {certificate.empirical_upper:.4g}."
        )
    return Verification(fresh.risk, lower, fresh.draws)


def verify(
    certificate: CertificateRecord,
    data: Any,
    groups: Any,
    draws: int | None,
    seed: int | None,
    held_out: Any = None,
    held_out_groups: Any = None,
) -> Verification:
    """Carry out `Certificate.verify`."""
    net, ids = certificate.posterior, group_ids(groups, "groups")
    # The file must not decide how weak its own test is.
    draws = max(certificate.draws, FEWEST_DRAWS) if draws is None else COUNT.check("draws", draws)
    if certificate.grouped != (ids is not None):
        raise VerificationError(
            "The certificate counts groups. Give their IDs as groups=… (dataset.group=…)."
            if certificate.grouped
            else "The certificate takes every example as independent, but these come in groups."
        )
    with isolated():
        stream = stream_for(net.model, data if ids is None else in_order(data))
        # The user may have scaled the examples already.
        sample = selected([scaled(net, stream), stream], ids, certificate.example_hashes)
        at_the_mean = net.module_at(net.q.mean)
        for name, weight in at_the_mean.named_parameters():
            weight.requires_grad_(name in net.q.mean)
        needs = Needs.OWN_WEIGHTS | Needs.DRAWN_WEIGHTS | Needs.INDEPENDENT_EXAMPLES
        declared = certificate.settings.natural_repeats
        with refusals_refute():
            validate(Task(at_the_mean, needs, sample, natural_repeats=declared))
        _check_prior(certificate, sample.first.x)
        require_equal("n", certificate.n, sample.n)
        _check_divergence(certificate)
        _check_duplicates(certificate, sample)
        _check_arithmetic(certificate)
        found = _check_errors(certificate, sample, draws, seed)
        if held_out is None:
            saved = (n for n in OF_HELD_OUT if getattr(certificate, n) is not None)
            return replace(found, unchecked=tuple(saved))
        others = group_ids(held_out_groups, "held_out_groups")
        if certificate.grouped != (others is not None):
            raise VerificationError("Give held_out_groups if, and only if, there are groups.")
        further = stream_for(net.model, held_out if others is None else in_order(held_out))
        against_held_out(certificate, sample, Sample(scaled(net, further), others), again=True)
        return found
