"""Σ_y, each class's covariance in the space of the network's input, and s = ∇ₓℓᵀ Σ_y ∇ₓℓ."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from gradbound.adapt.examples import Examples
from gradbound.checks import COVARIANCE
from gradbound.errors import DataError

# Up to here, a product with every class costs less than copying each example's own variances.
FEW_CLASSES = 16


class Covariance(Protocol):
    """The bounds need only these two things of the classes' covariances."""

    def quadratic(self, gradients: Tensor, labels: Tensor) -> Tensor:
        """Return s for each row of `gradients`."""

    def largest_variance(self) -> float:
        """Return σ_y² of Theorem 3.4, the largest eigenvalue of any Σ_y."""


@dataclass(frozen=True)
class Isotropic:
    """Σ_y = variance·I for every class."""

    variance: float

    def quadratic(self, gradients: Tensor, labels: Tensor) -> Tensor:
        return self.variance * gradients.square().sum(1)

    def largest_variance(self) -> float:
        return self.variance


@dataclass(frozen=True)
class Diagonal:
    """Row y of `variances` is the diagonal of Σ_y."""

    variances: Tensor

    def quadratic(self, gradients: Tensor, labels: Tensor) -> Tensor:
        squares, variances = gradients.square(), self.variances.to(gradients)
        if len(variances) > FEW_CLASSES:
            return torch.linalg.vecdot(squares, variances[labels])
        return (squares @ variances.T).gather(1, labels[:, None])[:, 0]

    def largest_variance(self) -> float:
        return float(self.variances.max())


@dataclass(frozen=True)
class Full:
    """Σ_y = FᵀF. With fewer examples than coordinates, F is far smaller than Σ_y."""

    factors: dict[int, Tensor]

    def quadratic(self, gradients: Tensor, labels: Tensor) -> Tensor:
        """Here s = ‖F∇ₓℓ‖², with the factor F of each example's class."""
        s = gradients.new_zeros(len(labels))
        for label in labels.unique().tolist():
            rows = torch.nonzero(labels == label)[:, 0]
            projected = gradients[rows] @ self.factors[label].to(gradients).T
            s = s.index_add(0, rows, projected.square().sum(1))
        return s

    def largest_variance(self) -> float:
        """FFᵀ and FᵀF share their largest eigenvalue, so the smaller of them is used."""
        grams = (f @ f.T if len(f) < f.shape[1] else f.T @ f for f in self.factors.values())
        return max(float(torch.linalg.eigvalsh(gram)[-1]) for gram in grams)


def _class_factor(examples: Examples, label: int, weights: Tensor | None) -> Tensor:
    members = examples.y == label
    if members.sum() < 2:
        raise DataError(
            f"Class {label} has one example here, so its covariance cannot be measured. "
            "Give it more examples, or give the covariance as a number."
        )
    x = examples.x[members].flatten(1).double()
    shares = torch.ones_like(x[:, 0]) if weights is None else weights.to(x)[members]
    shares /= shares.sum().clamp_min(torch.finfo(x.dtype).tiny)
    unbiasing = len(x) / (len(x) - 1) if weights is None else 1.0
    return x.sub_(shares @ x).mul_((unbiasing * shares).sqrt()[:, None])


def measure_covariance(
    mode: str | float, examples: Examples, weights: Tensor | None = None
) -> Covariance:
    """Estimate Σ_y without bias, or exactly for the distribution that `weights` define.

    A number as the `mode` is the variance itself.
    """
    mode = COVARIANCE.check("covariance", mode)
    if isinstance(mode, float):
        return Isotropic(mode)
    labels, dtype = examples.y.unique().tolist(), examples.x.dtype
    factor = partial(_class_factor, examples, weights=weights)
    if mode == "full":
        return Full({label: _at_most_square(factor(label)).to(dtype) for label in labels})
    variances = examples.x.new_zeros(max(labels) + 1, examples.x[0].numel())
    for label in labels:
        variances[label] = factor(label).square_().sum(0)
    return Diagonal(variances) if mode == "diagonal" else Isotropic(float(variances.max()))


def _at_most_square(factor: Tensor) -> Tensor:
    rows, columns = factor.shape
    return torch.linalg.qr(factor, mode="r").R if rows > 2 * columns else factor
