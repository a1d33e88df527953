"""The one certifying procedure: from a checked task to a certificate (docs/certificates.md)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradbound.adapt.copying import private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import Interface, interface_of, set_interface
from gradbound.adapt.layers import running_normalisations
from gradbound.certificates import statement
from gradbound.certificates.certificate import Certificate
from gradbound.certificates.counting import Count, Predictions, baseline_error, duplicates
from gradbound.certificates.held_out import HeldOutBound
from gradbound.certificates.learnt_prior import split_indices, train_prior_mean
from gradbound.certificates.one_network import DrawnNetwork, draw_network, mean_network
from gradbound.certificates.record import RandomParts, random_part
from gradbound.certificates.routes import routes_of
from gradbound.certificates.settings import CertifySettings
from gradbound.certificates.testing import against_held_out
from gradbound.errors import ModelError
from gradbound.gaussian.fit import fit_posterior
from gradbound.gaussian.fresh import reinitialise
from gradbound.gaussian.monte_carlo import estimate_risk
from gradbound.gaussian.net import Gaussian, StochasticNet
from gradbound.gaussian.risk_objective import RiskObjective
from gradbound.runtime import backward_in_eval_mode, seeded, trainable_names
from gradbound.safeguards.constants import Accounts
from gradbound.safeguards.merging import changed_since, snapshot
from gradbound.safeguards.repeats import repeated
from gradbound.safeguards.task import Needs, Task
from gradbound.safeguards.validation import validate

PriorTrainer = Callable[[nn.Module, Any, Tensor], nn.Module | None]
# Gives the part of the model that its trainable weights reach, and the whole sample for that.
RandomPart = Callable[[], tuple[nn.Module, Examples]]


def needs_of(settings: CertifySettings) -> Needs:
    """Say what a certificate with these settings needs of its task."""
    needs = Needs.DRAWN_WEIGHTS | Needs.GUARANTEE
    return needs if settings.prior == "independent" else needs | Needs.FRESH_PRIOR


@dataclass(frozen=True)
class Start:
    """The prior's mean `model`, and the examples that it never saw, as `network` takes them.

    `network` is the model, or its head if a frozen part has been run already. `units` are the
    places of those examples, or of their groups, in the sample. The fit starts at the prior of
    this `index`, and from `posterior` if there is one.
    """

    model: nn.Module
    network: nn.Module
    examples: Examples
    units: np.ndarray
    accounts: Accounts
    index: int = 0
    posterior: Gaussian | None = None


def _trains_whole(model: nn.Module, settings: CertifySettings) -> bool:
    """Tell whether training needs the inputs themselves, or changes what comes before the head."""
    layers = running_normalisations(model)
    return bool(settings.augment) or any(trainable_names(n) or not n.affine for n in layers)


def _by_users_trainer(task: Task, share: Examples, trainer: PriorTrainer, seed: int) -> nn.Module:
    interface = interface_of(task.model)
    with seeded(seed, "prior training"):
        ordinary = set_interface(task.model, Interface()).train()
        returned = trainer(ordinary, interface.unpacked(share.x), share.y)
    trained = private_copy(ordinary if returned is None else returned).to(share.x.device)
    # The trainer may return any model.
    return validate(Task(set_interface(trained, interface), Needs.DRAWN_WEIGHTS, task.sample)).model


def _start_of(
    task: Task,
    settings: CertifySettings,
    seed: int,
    trainer: PriorTrainer | None,
    whole: RandomPart,
) -> Start:
    """Overwrite the task's model with the prior's mean. `whole` runs its frozen part, once."""
    model, sample, accounts = task.model, task.sample, task.accounts
    if settings.prior != "independent":
        centre = settings.centre if settings.prior == "fresh" else "initialisation"
        reinitialise(model, centre, accounts.declared, seed)
    if not (settings.trains_on_a_share and settings.prior_share):
        return Start(model, *whole(), np.arange(sample.n), accounts)
    share, units = split_indices(sample.n, settings.prior_share, seed)
    if not (trainer or _trains_whole(model, settings)):
        network, examples = whole()
        in_share = np.isin(sample.units, share)
        train_prior_mean(network, examples.take(np.flatnonzero(in_share)), settings, seed)
        return Start(model, network, examples.take(np.flatnonzero(~in_share)), units, accounts)
    if trainer:
        model = _by_users_trainer(task, sample.part(share).examples(), trainer, seed)
    else:
        train_prior_mean(model, sample.part(share).examples(), settings, seed)
    return Start(
        model, *random_part(model, trainable_names(model), sample.part(units)), units, accounts
    )


def _best_network(
    start: Start, drawn: Iterable[DrawnNetwork], bound: Callable[[float, float], float]
) -> tuple[DrawnNetwork, Predictions]:
    """Return the network with the least bound, and its predictions."""
    pairs = ((net, Predictions.of(start.network, start.examples, net.weights)) for net in drawn)
    return min(pairs, key=lambda pair: bound(pair[1].errors / pair[1].n, pair[0].log_ratio))


def fitted(task: Task, start: Start, settings: CertifySettings, seed: int) -> Certificate:
    """Fit the posterior from this start, and measure its error."""
    model, network, examples, sample = start.model, start.network, start.examples, task.sample
    family, before = settings.priors_around(model), snapshot(model)
    n, discounted = len(start.units), duplicates(sample, task.natural_repeats)[0]
    log_priors = settings.price_of_prior(family, [start.index]) + start.accounts.nats

    def bound(upper: float, divergence: float) -> float:
        return statement.risk_bound(settings, upper, divergence, n, log_priors, discounted)

    objective = RiskObjective(network, list(family.mean), examples, bound, settings.sharpness)
    with backward_in_eval_mode(model):
        fit = fit_posterior(
            family, objective, examples, settings, seed, start.posterior, start.index
        )
    classes: tuple[Count, ...] = ()
    drawn = of_prior = None
    if settings.deterministic:
        draws = settings.candidates
        networks = (draw_network(fit.posterior, fit.prior, seed, number) for number in range(draws))
        drawn, found = _best_network(
            start, [mean_network(fit.prior)] if settings.is_held_out else networks, bound
        )
        risk, classes = found.errors / n, found.by_class(sample, task.natural_repeats)
    else:
        net = StochasticNet(network, fit.posterior)
        estimate = estimate_risk(net, examples, settings.draws, seed)
        risk, draws = estimate.risk, estimate.draws
    # Constants that had to be paid for may have seen the examples, and so the prior's mean too.
    is_informed = settings.method == "pac_bayes" and settings.prior in ("learnt", "independent")
    if is_informed and not start.accounts.paid_bits:
        found, delta = Predictions.of(network, examples), settings.delta + settings.delta_mc
        of_prior = HeldOutBound.of(found, sample, delta, settings.choices, task.natural_repeats)
    if changed := changed_since(model, before):
        raise ModelError(
            f"{changed[0]} changes in eval mode, so it learns from the bound's examples outside "
            "the KL."
        )
    used = [sample.input_hashes]
    if task.standardisation and task.held_out:
        # The held-out inputs gave the mean and std, so the certificate has used them.
        used.append(task.held_out.input_hashes)
    return Certificate(
        settings=settings,
        seed=seed,
        posterior=StochasticNet(model, fit.posterior, task.standardisation),
        prior_family=family,
        prior_indices=fit.indices,
        accounts=start.accounts,
        kl=fit.posterior.kl(fit.prior),
        drawn=drawn,
        n=n,
        grouped=sample.ids is not None,
        group_ids=sample.ids,
        example_hashes=sample.unit_hashes()[start.units],
        input_hashes=np.unique(np.concatenate(used)),
        repeats=int(repeated(sample.unit_hashes()).sum()),
        discounted=discounted,
        empirical_risk=risk,
        draws=draws,
        classes=classes,
        baseline_error=baseline_error(examples),
        prior_test_set_bound=of_prior,
    ).restated()


def certify_routes(
    task: Task,
    settings: CertifySettings,
    seed: int,
    whole: RandomPart,
    trainer: PriorTrainer | None = None,
) -> list[Certificate]:
    """Take each of the method's routes. Their certificates hold together."""
    sample, starts, found = task.sample, {}, []
    routes = routes_of(settings, sample.n, sample.ids is not None)
    for route in routes:
        if (is_trained := route.trains_on_a_share) not in starts:
            starts[is_trained] = _start_of(task, route, seed, trainer, whole)
        certificate = fitted(task, starts[is_trained], route, seed)
        if routes[-1].trains_on_a_share != is_trained:
            # A later route trains the model in place.
            certificate.posterior.model = private_copy(certificate.posterior.model)
        found.append(certificate)
    return found


def tightest(certificates: Iterable[Certificate]) -> Certificate:
    return min(certificates, key=lambda certificate: certificate.risk_bound)


def certify_task(
    task: Task, settings: CertifySettings, seed: int, trainer: PriorTrainer | None = None
) -> Certificate:
    """Certify by the best of the method's routes, and test that on any held-out examples."""
    whole = partial(RandomParts(trainable_names(task.model)), task.model, task.sample)
    best = tightest(certify_routes(task, settings, seed, whole, trainer))
    return against_held_out(best, task.sample, task.held_out) if task.held_out else best
