"""A diagonal Gaussian over some of a model's parameters, and the stochastic net that it defines."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from gradbound.errors import ModelError
from gradbound.measure.inspection import dtype_of, private_copy
from gradbound.measure.runtime import device_of, full_precision
from gradbound.posteriors.gaussian.local_noise import LocalNoise, find_local_parameters

log = logging.getLogger(__name__)

DRAWN_FLOATS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Gaussian:
    """By parameter name. A std may be one number for the whole tensor."""

    mean: Mapping[str, Tensor]
    std: Mapping[str, Tensor]

    def draw(self, names: list[str] | None = None, count: int | None = None) -> dict[str, Tensor]:
        """With `count`, that many independent draws along a new first axis."""
        drawn = {}
        for name in self.mean if names is None else names:
            mean = self.mean[name]
            shape = mean.shape if count is None else (count, *mean.shape)
            noise = torch.randn(shape, dtype=mean.dtype, device=mean.device)
            drawn[name] = torch.addcmul(mean, self.std[name], noise)
        return drawn

    def kl(self, prior: "Gaussian") -> float:
        """KL(self‖prior) in float64, of exactly the numbers that draws are made from."""
        total = 0.0
        for name, mean in self.mean.items():
            prior_std = prior.std[name].double()
            shift = (mean.double() - prior.mean[name].double()) / prior_std
            twice_log_ratio = 2 * (self.std[name].double() / prior_std).log()
            total += float((shift.square() + twice_log_ratio.expm1() - twice_log_ratio).sum()) / 2
        return total


def noisy_forward(
    model: nn.Module,
    q: Gaussian,
    local: list[str],
    drawn: dict[str, Tensor],
    x: Tensor,
    first_moments: list[Tensor] | None = None,
) -> Tensor:
    """Logits with the `drawn` weights, and a fresh draw of the `local` ones for every example."""
    weights = drawn | {name: q.mean[name] for name in local}
    if not local:
        return functional_call(model, weights, (x.clone(),))
    variances = {id(weights[name]): q.std[name].square().expand_as(weights[name]) for name in local}
    with LocalNoise(variances, len(x), first_moments) as watch:
        logits = functional_call(model, weights, (x.clone(),))
    if misused := [name for name in local if id(weights[name]) in watch.misused()]:
        raise ModelError(
            f"On some inputs {', '.join(misused)} is used more than once or on several rows of "
            "an example, and on others not. Control flow that depends on the data is not supported."
        )
    return logits


class StochasticNet:
    """The classifier that draws fresh weights from q for every prediction."""

    def __init__(self, model: nn.Module, q: Gaussian) -> None:
        self.model, self.q = model.eval(), q
        self._vectorise = True

    def mean_model(self) -> nn.Module:
        """An ordinary module at q's mean. No certificate covers it."""
        return self._module_at(self.q.mean)

    def sample_model(self) -> nn.Module:
        """An ordinary module at one draw from q, by torch's global generator."""
        return self._module_at(self.q.draw())

    @torch.no_grad()
    def _module_at(self, weights: Mapping[str, Tensor]) -> nn.Module:
        model = private_copy(self.model)
        for name, values in weights.items():
            model.get_parameter(name).copy_(values)
        return model

    def partition(self, x: Tensor) -> tuple[list[str], list[str]]:
        """The parameters sampled through pre-activations, and those that need real draws."""
        local = find_local_parameters(self.model, list(self.q.mean), x)
        return local, [name for name in self.q.mean if name not in local]

    def blocks_at_once(self, shared: list[str], block: int, chunk_size: int) -> int:
        drawn = sum(self.q.mean[name].numel() for name in shared)
        floats = DRAWN_FLOATS_AT_ONCE * (32 if device_of(self.model).type == "cuda" else 1)
        return max(1, min(chunk_size // block, floats // max(drawn, 1)))

    def block_logits(self, blocks: Tensor, local: list[str], shared: list[str]) -> Tensor:
        """`blocks` is (draws, examples, …), and each block gets its own independent draw."""

        def forward(drawn: dict[str, Tensor], x: Tensor) -> Tensor:
            return noisy_forward(self.model, self.q, local, drawn, x)

        if not shared:
            return forward({}, blocks.flatten(0, 1)).unflatten(0, blocks.shape[:2])
        if self._vectorise and len(blocks) > 1:
            try:
                drawn = self.q.draw(shared, len(blocks))
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return vmap(forward, randomness="different")(drawn, blocks)
            except RuntimeError as error:
                log.debug("vmap does not support this model; looping over draws: %s", error)
                self._vectorise = False
        return torch.stack([forward(self.q.draw(shared), x) for x in blocks])

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """A class for each input, each from its own draw by torch's global generator."""
        x = torch.as_tensor(x, device=device_of(self.model))
        x = x.to(dtype_of(self.model)) if x.is_floating_point() else x
        local, shared = self.partition(x)
        parts = x[:, None].split(self.blocks_at_once(shared, 1, 512))
        with full_precision():
            return torch.cat([self.block_logits(p, local, shared)[:, 0].argmax(1) for p in parts])
