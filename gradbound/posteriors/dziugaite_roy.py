"""Dziugaite and Roy 2017: the posterior and the prior's variance, fitted from the SGD solution."""

import math

from torch import nn

from gradbound.bounds.risk import DZIUGAITE_ROY_B, DZIUGAITE_ROY_C, pac_bayes_kl
from gradbound.config.settings import CertifySettings, DziugaiteRoySettings
from gradbound.errors import ModelError
from gradbound.measure.examples import Examples
from gradbound.measure.inspection import check_model, refuse_foreign_parameters
from gradbound.posteriors.gaussian.fit import PriorFamily, fit_posterior
from gradbound.posteriors.gaussian.monte_carlo import estimate_risk
from gradbound.posteriors.gaussian.net import Gaussian, StochasticNet
from gradbound.posteriors.gaussian.risk_objective import RiskObjective

LARGEST_J = 5_000
START_J = round(DZIUGAITE_ROY_B * (math.log(DZIUGAITE_ROY_C) + 6))  # their start, v = e^(−6)
START_STD_RATIO = 0.3


def measure_dziugaite_roy(
    initial: nn.Module,
    solution: nn.Module,
    train: Examples,
    test: Examples,
    settings: DziugaiteRoySettings,
    seed: int,
) -> dict[str, float]:
    """`initial` is the net before it saw any data. The stochastic net is built on it alone."""
    if any(True for _ in initial.buffers()):
        raise ModelError(
            "posterior=dziugaite_roy starts from the SGD solution, whose buffers (BatchNorm's "
            "statistics) were learnt from the bound's examples outside the KL. "
            "Use experiment=certify."
        )
    check_model(solution.eval(), train)
    refuse_foreign_parameters(initial.eval(), train)
    centre = {name: weight.detach() for name, weight in initial.named_parameters()}
    # Index −j gives the variance c·e^(−j/b).
    family = PriorFamily(
        centre,
        unit=dict.fromkeys(centre, math.sqrt(DZIUGAITE_ROY_C)),
        groups=dict.fromkeys(centre, 0),
        step=1 / (2 * DZIUGAITE_ROY_B),
        low=-LARGEST_J,
        high=-1,
    )
    start = Gaussian(
        {name: weight.detach() for name, weight in solution.named_parameters()},
        {name: START_STD_RATIO * std for name, std in family.member([-START_J]).std.items()},
    )

    def bound(r: float, kl: float) -> float:
        # Only its slopes steer the fit, and they hardly depend on δ: a sweep of δ fits once.
        return pac_bayes_kl(r, kl, len(train), CertifySettings.delta)

    objective = RiskObjective(initial, list(centre), train, bound, CertifySettings.sharpness)
    fit = fit_posterior(family, objective, train, settings, seed, start, -START_J)
    net = StochasticNet(initial, fit.posterior)
    estimate = estimate_risk(net, train, settings.draws, seed)
    return {
        "kl": fit.posterior.kl(fit.prior),
        "j": -fit.indices[0],
        "empirical": estimate.risk,
        "draws": estimate.draws,
        "held_out": estimate_risk(net, test, min(len(test), settings.draws), seed, "test").risk,
    }
