"""The library's probes: `probe` at a model's own weights, and `probe_prior` at prior draws."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from gradbound.bounds.catalogue import complexities
from gradbound.bounds.complexity import Complexity
from gradbound.bounds.draws import summarise
from gradbound.bounds.evidence import Evidence
from gradbound.bounds.terms import Sample, Terms, normalised_weights
from gradbound.checks import COUNT, POSITIVE, SEED
from gradbound.config.settings import PriorSettings
from gradbound.measure.covariance import measure_covariance
from gradbound.measure.gradients import measure_draw
from gradbound.measure.inspection import check_model, private_copy
from gradbound.measure.layers import linear_weight_count
from gradbound.measure.losses import LOSSES, Loss, resolve_loss
from gradbound.measure.prior import PriorProber, draw_blocks
from gradbound.measure.runtime import isolated
from gradbound.measure.user_data import as_examples
from gradbound.store.files import Artifact


@dataclass(frozen=True, repr=False)
class Probe:
    """Each example's loss ℓ, ‖∇ₓℓ‖² and s = ∇ₓℓᵀ Σ_y ∇ₓℓ, in the order of the data."""

    loss: np.ndarray
    grad_sq: np.ndarray
    s: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @property
    def mean_loss(self) -> float:
        """L = E ℓ."""
        return float(self.weights @ self.loss)

    @property
    def mean_grad_sq(self) -> float:
        """E ‖∇ₓℓ‖²."""
        return float(self.weights @ self.grad_sq)

    @property
    def mean_s(self) -> float:
        """G = E s."""
        return float(self.weights @ self.s)

    def terms(self, lam: float, m: int) -> Terms:
        """Φ, T, R, J and U for a training set of m examples. No network is run."""
        return Sample(self.loss, self.s, self.labels, self.weights).terms([lam], m)[0]

    def __repr__(self) -> str:
        return (
            f"Probe({len(self.loss)} examples, mean_loss={self.mean_loss:.6g}, "
            f"mean_grad_sq={self.mean_grad_sq:.6g}, mean_s={self.mean_s:.6g})"
        )


def probe(
    model: nn.Module,
    data: Any,
    loss: str | Loss = "nll",
    covariance: str | float = "diagonal",
    weights: Any = None,
) -> Probe:
    """Measure losses and input gradients at the model's weights, in eval mode, on a copy.

    data: a Dataset, a DataLoader, or a pair (x, y) of tensors or arrays.
    loss: "nll", "hinge", or a function from (outputs, labels) to one loss ≥ 0 per example.
    covariance: "diagonal", "max", "full", or σ_y² as a number.
    weights: one per example, for quadrature rules or reweighted samples.
    """
    with isolated():
        network = private_copy(model).requires_grad_(False)
        examples = as_examples(data, network, needs_gradients=True)
        shares = normalised_weights(weights, len(examples))
        loss_function = resolve_loss(loss)
        check_model(network, examples, has_logit_per_class=loss_function in LOSSES.values())
        given = None if weights is None else torch.from_numpy(shares)
        sigma = measure_covariance(covariance, examples, given)
        draw = measure_draw(network, examples, loss_function, sigma)
    assert draw.grad_sq is not None and draw.s is not None
    return Probe(draw.loss, draw.grad_sq, draw.s, examples.y.cpu().numpy(), shares)


@dataclass(frozen=True)
class PriorProbe:
    """Draws from N(0, variance·I), each probed on the same examples."""

    variance: float
    blocks: list[Artifact] = field(repr=False)
    linear_weights: int | None = field(repr=False)

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """Losses, gradient norms, label balance and full over diagonal G."""
        return summarise(self.blocks, [], 1).statistics()

    @property
    def mean_loss(self) -> float:
        return float(self.statistics["mean_loss"])

    @property
    def mean_grad_sq(self) -> float:
        return float(self.statistics["mean_grad_sq"])

    def bounds(self, lam: float, m: int) -> dict[str, Complexity]:
        """Each estimate of the complexity term C(λ, p), by the name that results.csv uses."""
        lam, m = POSITIVE.check("lam", lam), COUNT.check("m", m)
        summary = summarise(self.blocks, [lam], m)
        return complexities(Evidence(summary, lam, m, self.variance, self.linear_weights))

    def diagnostics(self, lam: float, m: int) -> dict[str, Any]:
        """`statistics`, and the shares of draws with Φ > T and with Φ > T + R."""
        return self.statistics | summarise(self.blocks, [lam], m).exceedances(lam)


def probe_prior(
    model: nn.Module,
    data: Any,
    variance: float = 0.01,
    draws: int = 32,
    loss: str | Loss = "nll",
    covariance: str | float = "diagonal",
    batchnorm: str = "calibrated",
    compare_full: bool | str = "auto",
    seed: int = 0,
) -> PriorProbe:
    """Probe the model's architecture at weights drawn from N(0, variance·I).

    Normalisation layers keep scale 1 and shift 0. BatchNorm's statistics are "calibrated" for
    each draw on a batch of `data`, or "fresh". The other arguments are those of `probe`.
    """
    variance, loss_function = POSITIVE.check("variance", variance), resolve_loss(loss)
    settings = PriorSettings(
        draws=draws,
        examples=None,
        covariance=covariance,
        batchnorm=batchnorm,
        compare_full=compare_full,
    )
    with isolated():
        network = private_copy(model)
        examples = as_examples(data, network, needs_gradients=True)
        seed = SEED.check("seed", seed)
        prober = PriorProber(network, examples, loss_function, settings, seed)
        blocks = [prober.probe([variance], block)[0] for block in draw_blocks(settings.draws)]
    lipschitz = loss_function in LOSSES.values()
    return PriorProbe(variance, blocks, linear_weight_count(network) if lipschitz else None)
