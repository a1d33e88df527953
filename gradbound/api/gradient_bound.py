"""The library's entry point to the posterior gradient bound."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from gradbound.bounds.posterior_gradient import GradientBound, posterior_gradient_bound
from gradbound.checks import PROBABILITY, SEED
from gradbound.measure.inspection import private_copy
from gradbound.measure.losses import Loss, resolve_loss
from gradbound.measure.runtime import isolated
from gradbound.measure.user_data import as_examples
from gradbound.posteriors.gaussian.net import StochasticNet
from gradbound.posteriors.gradient import GradientSettings, fit_gradient_posterior


@dataclass(frozen=True)
class GradientResult:
    """`further_loss` is the posterior's loss on held-out examples that the bound did not use."""

    bound: GradientBound
    further_loss: float
    posterior: StochasticNet


def gradient_bound(
    model: nn.Module,
    data: Any,
    held_out: Any,
    loss: str | Loss = "nll",
    delta: float = 0.01,
    seed: int = 0,
    **settings: Any,
) -> GradientResult:
    """Train a posterior over the model's architecture on `data`, and bound its expected loss.

    The model's weights are not used. `held_out` must have played no part in choosing anything.
    `settings` are the keys of conf/posterior/gradient.yaml.
    """
    checked = GradientSettings.from_mapping({"epochs": None} | settings)
    delta, seed = PROBABILITY.check("delta", delta), SEED.check("seed", seed)
    with isolated():
        network = private_copy(model)
        train, test = (as_examples(d, network, needs_gradients=True) for d in (data, held_out))
        fit = fit_gradient_posterior(network, train, test, resolve_loss(loss), checked, seed)
    bound = posterior_gradient_bound(fit.measurement, delta)
    return GradientResult(bound, fit.further_loss, fit.posterior)
