"""What a certificate holds, and the bounds that follow from it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch import nn

from gradbound.adapt.examples import Examples
from gradbound.adapt.sample import Sample
from gradbound.bounds.kinds import CERTIFICATE
from gradbound.certificates import statement
from gradbound.certificates.counting import Count
from gradbound.certificates.held_out import HeldOutBound
from gradbound.certificates.one_network import DrawnNetwork
from gradbound.certificates.settings import CertifySettings
from gradbound.gaussian.fit import PriorFamily
from gradbound.gaussian.frozen_part import past_frozen_part
from gradbound.gaussian.net import Gaussian, StochasticNet
from gradbound.safeguards.constants import Accounts
from gradbound.safeguards.merging import snapshot


def random_part(model: nn.Module, names: list[str], sample: Sample) -> tuple[nn.Module, Examples]:
    """Return the part of the model that the weights `names` reach, and the examples for it."""
    network, examples = past_frozen_part(model, names, sample, sample.first.x)
    return network, sample.with_groups(examples)


class RandomParts:
    """This remembers each sample's features, for as long as the model's fixed tensors stay.

    A head shares the weights `names` with the model for which it was first asked.
    """

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._known: dict[Sample, tuple[list[str], nn.Module, Examples]] = {}

    def __call__(self, model: nn.Module, sample: Sample) -> tuple[nn.Module, Examples]:
        fixed = [hashed for name, hashed in snapshot(model).items() if name not in self.names]
        if (known := self._known.get(sample)) and known[0] == fixed:
            return known[1:]
        network, examples = random_part(model, self.names, sample)
        if network is not model:
            self._known[sample] = fixed, network, examples
        return network, examples


@dataclass(frozen=True, repr=False, kw_only=True)
class CertificateRecord:
    """The fields of a `Certificate`, which explains them."""

    settings: CertifySettings
    seed: int
    posterior: StochasticNet
    prior_family: PriorFamily
    prior_indices: list[int]
    accounts: Accounts
    kl: float
    drawn: DrawnNetwork | None
    n: int
    grouped: bool = False
    # The IDs may name people, so they are never saved.
    group_ids: np.ndarray | None = None
    example_hashes: np.ndarray
    input_hashes: np.ndarray | None
    repeats: int
    discounted: int
    empirical_risk: float
    draws: int
    classes: tuple[Count, ...] = ()
    baseline_error: float | None
    empirical_upper: float = 1.0
    risk_bound: float = 1.0
    prior_test_set_bound: HeldOutBound | None = None
    held_out_error: float | None = None
    test_set_bound: HeldOutBound | None = None
    kind: str = field(default=CERTIFICATE, init=False)

    @property
    def prior(self) -> Gaussian:
        """The prior p."""
        return self.prior_family.member(self.prior_indices)

    @property
    def divergence(self) -> float:
        """KL(q‖p), or ln(q/p) at the weights of one drawn network."""
        return self.drawn.log_ratio if self.drawn else self.kl

    def _prices(self) -> tuple[float, float]:
        of_scales = self.settings.price_of_prior(self.prior_family, self.prior_indices)
        return of_scales, self.accounts.nats

    @property
    def log_prior_choices(self) -> float:
        """The logarithm of the number of priors that could have been used."""
        return sum(self._prices())

    @property
    def ledger(self) -> tuple[statement.LedgerEntry, ...]:
        """Each δ that is spent, and the choices among which it is divided."""
        return statement.ledger(self.settings, *self._prices())

    @property
    def confidence(self) -> float:
        """The probability with which the bound holds."""
        return 1 - sum(entry.delta for entry in self.ledger)

    @property
    def per_class(self) -> tuple[float, ...]:
        """For one network, a bound on each class's error. They hold together, at their own δ."""

        def bound(count: Count) -> float:
            nats = self.log_prior_choices + math.log(len(self.classes))
            rate = count.errors / max(count.n, 1)
            return statement.risk_bound(
                self.settings, rate, self.divergence, count.n, nats, count.discounted
            )

        return tuple(map(bound, self.classes))

    def restated(self, **changes: Any) -> Self:
        """Compute every bound from the measurements, with another `delta` or `choices` if given."""
        settings, nats = replace(self.settings, **changes), self.log_prior_choices
        upper = statement.empirical_upper(settings, self.empirical_risk, self.draws)
        bound = statement.risk_bound(
            settings, upper, self.divergence, self.n, nats, self.discounted
        )
        of_prior, own = (
            beside and beside.at(settings.delta + settings.delta_mc, settings.choices)
            for beside in (self.prior_test_set_bound, self.test_set_bound)
        )
        return replace(
            self,
            settings=settings,
            empirical_upper=upper,
            risk_bound=bound,
            prior_test_set_bound=of_prior,
            test_set_bound=own,
        )
