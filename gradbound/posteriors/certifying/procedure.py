"""From an ordinary model and its data to a certificate (docs/certificates.md)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradbound.checks import SEED
from gradbound.errors import ModelError, SettingError
from gradbound.measure.examples import Examples
from gradbound.measure.inspection import check_model, private_copy
from gradbound.measure.runtime import isolated, seeded
from gradbound.posteriors.certifying import statement
from gradbound.posteriors.certifying.certificate import Certificate
from gradbound.posteriors.certifying.held_out import held_out_bound
from gradbound.posteriors.certifying.learnt_prior import train_prior_mean
from gradbound.posteriors.certifying.sample import (
    example_hashes,
    independent_examples,
    split_indices,
)
from gradbound.posteriors.certifying.settings import CertifySettings
from gradbound.posteriors.gaussian.fit import PriorFamily, check_prior_draw, fit_posterior
from gradbound.posteriors.gaussian.fresh import reinitialise
from gradbound.posteriors.gaussian.monte_carlo import estimate_risk
from gradbound.posteriors.gaussian.net import StochasticNet
from gradbound.posteriors.gaussian.risk_objective import RiskObjective

PriorTrainer = Callable[[nn.Module, Tensor, Tensor], nn.Module | None]


def certify(
    model: nn.Module,
    data: Any,
    seed: int = 0,
    train_prior: PriorTrainer | None = None,
    **settings: Any,
) -> Certificate:
    """Train a stochastic net of the model's architecture on `data`, and certify its 0-1 risk.

    The model is left as it is, and its weights are used only with prior="independent".
    data: an i.i.d. sample, as a Dataset, a DataLoader, or a pair (x, y).
    train_prior: your own trainer for prior="learnt". It gets a freshly initialised copy of the
        model and the prior's share (x, y), and must use no other part of `data`.
    settings: the keys of conf/posterior/certificate.yaml, listed in docs/certificates.md.
    """
    if train_prior is not None and settings.setdefault("prior", "learnt") != "learnt":
        raise SettingError('train_prior is not allowed with another prior than "learnt".')
    checked = CertifySettings.from_mapping(settings)
    with isolated():
        network = private_copy(model)
        examples = independent_examples(data, network)
        return certify_examples(network, examples, checked, SEED.check("seed", seed), train_prior)


def _prior_network(
    model: nn.Module,
    examples: Examples,
    settings: CertifySettings,
    seed: int,
    train_prior: PriorTrainer | None,
) -> tuple[nn.Module, Examples]:
    """The prior's mean network, and the examples that it never saw."""
    if settings.prior == "independent":
        return model, examples
    centre = settings.centre if settings.prior == "fresh" else "initialisation"
    reinitialise(model, centre, settings.independent, seed)
    if settings.prior == "fresh":
        return model, examples
    check_model(model, examples)
    share, rest = map(examples.take, split_indices(len(examples), settings.prior_share, seed))
    if train_prior is None:
        train_prior_mean(model, share, settings, seed)
        return private_copy(model), rest
    with seeded(seed, "prior training"):
        returned = train_prior(model.train(), share.x, share.y)
    return private_copy(model if returned is None else returned).to(rest.x.device), rest


def certify_examples(
    model: nn.Module,
    examples: Examples,
    settings: CertifySettings,
    seed: int,
    train_prior: PriorTrainer | None = None,
) -> Certificate:
    """Overwrites `model`. It stays in eval mode from the moment that it meets the n examples."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError(
            "The weights of a TorchScript module cannot be redrawn. Pass it unscripted."
        )
    model, examples = _prior_network(model.eval(), examples, settings, seed, train_prior)
    family, n = PriorFamily.around(model, settings.scale, settings.tuning), len(examples)
    check_prior_draw(model, family, examples, seed)
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def bound(upper: float, kl: float) -> float:
        return statement.risk_bound(settings, upper, kl, n, family.log_size)

    objective = RiskObjective(model, list(family.mean), examples, bound, settings.sharpness)
    fit = fit_posterior(family, objective, examples, settings, seed)
    posterior, kl = StochasticNet(model, fit.posterior), fit.posterior.kl(fit.prior)
    _refuse_changed_buffers(model, state)
    estimate = estimate_risk(posterior, examples, settings.draws, seed)
    upper = statement.empirical_upper(settings, estimate.risk, estimate.draws)
    beside = None
    if settings.prior != "fresh":
        delta = settings.delta + settings.delta_mc
        beside = held_out_bound(model, examples, delta, settings.choices)
    return Certificate(
        risk_bound=bound(upper, kl),
        kl=kl,
        n=n,
        draws=estimate.draws,
        empirical_risk=estimate.risk,
        empirical_upper=upper,
        seed=seed,
        settings=settings,
        posterior=posterior,
        prior_family=family,
        prior_indices=fit.indices,
        example_hashes=example_hashes(examples),
        prior_test_set_bound=beside,
    )


def _refuse_changed_buffers(model: nn.Module, before: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name not in before or not torch.equal(buffer, before[name]):
            raise ModelError(
                f"The buffer {name} changes in eval mode, so it learns from the bound's examples "
                "outside the KL."
            )
