"""The library's entry point to the posterior gradient bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradbound.adapt.embeddings import gradient_note, take_tokens_again
from gradbound.adapt.losses import Loss
from gradbound.api.arguments import DELTA, LOSS, public, settings_among
from gradbound.bounds.posterior_gradient import GradientBound, posterior_gradient_bound
from gradbound.checks import PROBABILITY, SEED
from gradbound.gaussian.net import StochasticNet
from gradbound.posteriors.gradient import NEEDS, GradientSettings, fit_gradient_posterior
from gradbound.safeguards.constants import Accounts
from gradbound.safeguards.validation import checked_task, differentiable


@dataclass(frozen=True)
class GradientResult:
    """`further_loss` is the posterior's loss on held-out examples that the bound did not use.

    `accounts` lists what was declared independent of the data, or paid for. `note` says what the
    gradients are by, if some inputs are whole numbers.
    """

    bound: GradientBound
    further_loss: float
    posterior: StochasticNet
    accounts: Accounts | None = None
    note: str = ""


@public
def gradient_bound(
    model: nn.Module,
    data: Any,
    held_out: Any,
    loss: str | Loss = LOSS,
    delta: float = DELTA,
    seed: int = 0,
    *,
    epochs: int | None = None,
    batch_size: int = GradientSettings.batch_size,
    learning_rate: float = GradientSettings.learning_rate,
    warmup: float = GradientSettings.warmup,
    centre: str = GradientSettings.centre,
    covariance: str | float = GradientSettings.covariance,
    split: str = GradientSettings.split,
    draws: int = GradientSettings.draws,
    independent: str | Sequence[str] = GradientSettings.independent,
    natural_repeats: bool = GradientSettings.natural_repeats,
) -> GradientResult:
    """Train a posterior q over the model's architecture, and bound its expected loss.

    The input gradients are paid for at the posterior, where training can make them small:

        E_q L_D ≤ E_q L_S + (E_q[T + R] + KL(q‖p) + ln(H/δ))/λ.

    L_D and L_S are the true and the training loss. T is the gradient term of the paper's Lemma 3.3,
    R is the label term that it leaves out, and H counts the choices of λ and of the prior. Casado
    et al. (2024) give bounds of this form. The result is model-based: a theorem if the classes are
    Gaussian. Where the data refute that, it is an estimate.

    Args:
        model: A classifier that autograd can differentiate twice. Its trainable weights are not
            used.
        data: The training sample: a Dataset, a DataLoader, a pair (x, y), or a dict of tensors.
        held_out: Examples that played no part in choosing anything. Half give T, R and the class
            covariances, and half give `further_loss`.
        loss: "nll", "hinge", or a function from (outputs, labels) to one loss ≥ 0 for each example.
        delta: δ, the chance that the sample misleads.
        seed: Decides the prior, the split and every draw.
        epochs: The epochs of Adam on the posterior. By default 10, or enough for 1,500 steps.
        batch_size: The number of examples in each step of that fit.
        learning_rate: The rate of that fit, in units of the prior's std.
        warmup: The share of the fit over which the gradient and KL terms are switched on.
        centre: The prior's mean, "zero" or "initialisation".
        covariance: Each class's covariance. Any but "full" makes the bound an estimate:
            "diagonal", "max", or a variance as a number.
        split: "test" measures T and R on `held_out`. "train" uses `data`, and gives an estimate.
        draws: How many weight draws measure T and R.
        independent: Names or patterns of frozen parameters, buffers and other tensors that never
            saw the data.
        natural_repeats: Declares that equal and nearly equal examples were drawn independently.

    Returns:
        The bound with its parts and its kind, and the posterior.

    Examples:
        >>> import torch, gradbound
        >>> y = torch.arange(2000) % 2
        >>> x = torch.randn(2000, 5) + 2 * y[:, None] - 1
        >>> train, held_out = (x[:1000], y[:1000]), (x[1000:], y[1000:])
        >>> result = gradbound.gradient_bound(torch.nn.Linear(5, 2), train, held_out, epochs=30)
        >>> result.further_loss < result.bound.value < 0.5
        True
    """
    settings = settings_among(GradientSettings, locals())
    delta, seed = PROBABILITY.check("delta", delta), SEED.check("seed", seed)
    declared = {"independent": settings.independent, "natural_repeats": settings.natural_repeats}
    task = checked_task(model, data, NEEDS, held_out=held_out, loss=loss, **declared)
    fit = fit_gradient_posterior(differentiable(task), settings, seed)
    bound = posterior_gradient_bound(fit.measurement, delta)
    note = gradient_note(fit.posterior.model)
    take_tokens_again(fit.posterior.model)
    return GradientResult(bound, fit.further_loss, fit.posterior, fit.accounts, note)
