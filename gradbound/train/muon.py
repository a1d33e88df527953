"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

torch.optim.Muon takes no convolution, and works in bfloat16, which most processors only emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.8
# The published quintic, which raises small singular values as fast as it can.
QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 4
# With updates of this root mean square, AdamW's rates and weight decay suit Muon (Liu et al. 2025).
ADAM_RMS = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and move the singular values to about 1, by Newton–Schulz."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = QUINTIC
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Each weight counts as a matrix with a row for each output."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (w for w in group["params"] if w.grad is not None):
                gradient = weight.grad.flatten(1)
                average = self.state[weight].setdefault("average", torch.zeros_like(gradient))
                average.lerp_(gradient, 1 - MOMENTUM)
                update = orthogonalised(gradient.lerp(average, MOMENTUM)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * ADAM_RMS * max(gradient.shape) ** 0.5)
