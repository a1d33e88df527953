"""A certificate: how it reads, and how it is saved and loaded."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.bounds.kinds import CERTIFICATE
from gradbound.bounds.risk import rounded_up
from gradbound.errors import ModelError, StoreError
from gradbound.measure.inspection import private_copy
from gradbound.measure.runtime import device_of, model_state, to_arrays, to_tensors
from gradbound.posteriors.certifying.held_out import HeldOutBound
from gradbound.posteriors.certifying.settings import CertifySettings
from gradbound.posteriors.certifying.statement import LedgerEntry, ledger
from gradbound.posteriors.certifying.verification import Verification, verify
from gradbound.posteriors.gaussian.fit import PriorFamily
from gradbound.posteriors.gaussian.net import Gaussian, StochasticNet
from gradbound.store.files import Artifact, load_artifact, save_artifact

NUMBERS = ("risk_bound", "kl", "n", "draws", "empirical_risk", "empirical_upper", "seed")
PRIOR_DESCRIPTIONS = {
    "fresh": "a fresh initialisation that saw no data",
    "learnt": "learnt on a random share of the data, which is not counted in n",
    "independent": "the given weights, declared independent of the data",
}


@dataclass(frozen=True, repr=False)
class Certificate:
    """With probability `confidence`, the 0-1 risk of `posterior` is at most `risk_bound`.

    `draws` is N, `empirical_risk` is r̂, and `empirical_upper` is r⁺.
    """

    risk_bound: float
    kl: float
    n: int
    draws: int
    empirical_risk: float
    empirical_upper: float
    seed: int
    settings: CertifySettings
    posterior: StochasticNet
    prior_family: PriorFamily
    prior_indices: list[int]
    example_hashes: np.ndarray
    prior_test_set_bound: HeldOutBound | None = None
    kind: str = field(default=CERTIFICATE, init=False)

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        return ledger(self.settings, self.prior_family.log_size)

    @property
    def confidence(self) -> float:
        return 1 - sum(entry.delta for entry in self.ledger)

    @property
    def prior(self) -> Gaussian:
        return self.prior_family.member(self.prior_indices)

    def __repr__(self) -> str:
        lines = [
            f"0-1 risk ≤ {rounded_up(self.risk_bound)} with confidence {self.confidence:.12g} "
            f"({self.kind}; inequality: {self.settings.inequality})",
            "It covers the retrained stochastic net in .posterior, which draws fresh weights for",
            "each prediction, on i.i.d. data. It does not cover the weights that were passed in.",
            f"  empirical risk  {self.empirical_risk:.4g}, "
            f"at most {rounded_up(self.empirical_upper)} (N = {self.draws:,} independent draws)",
            f"  KL              {self.kl:,.1f} nats on n = {self.n:,} examples",
            f"  prior           {PRIOR_DESCRIPTIONS[self.settings.prior]}",
        ]
        for entry in self.ledger:
            shared = f", shared by {entry.choices} ({entry.log_choices:.1f} nats)"
            lines.append(
                f"  δ = {entry.delta:<11g} for {entry.purpose}{shared * bool(entry.choices)}"
            )
        if self.prior_test_set_bound:
            lines.append(
                "Beside it, with its own δ, the test-set bound of the prior's mean network:"
            )
            lines.append(f"  {self.prior_test_set_bound}")
        return "\n".join(lines)

    def to_artifact(self) -> Artifact:
        family, beside = self.prior_family, self.prior_test_set_bound
        arrays = (
            to_arrays(model_state(self.posterior.model), "prior/")
            | to_arrays(self.posterior.q.mean, "mean/")
            | to_arrays(self.posterior.q.std, "std/")
            | {"example_hashes": self.example_hashes}
        )
        info = {name: getattr(self, name) for name in NUMBERS} | {
            "settings": asdict(self.settings),
            "family": {
                key: getattr(family, key) for key in ("unit", "groups", "step", "low", "high")
            },
            "prior_indices": self.prior_indices,
            "prior_test_set_bound": beside and asdict(beside),
        }
        return Artifact(arrays, {"certificate": info})

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file with the numbers, the prior and the posterior. No pickle."""
        save_artifact(Path(path), self.to_artifact())

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module) -> "Certificate":
        """`model` gives the architecture. Its weights are neither used nor changed."""
        if not Path(path).is_file():
            raise StoreError(f"There is no certificate at {path}.")
        artifact = load_artifact(Path(path))
        if "certificate" not in artifact.info:
            raise StoreError(f"{path} is a gradbound file, but not a certificate.")
        return cls.from_artifact(artifact, model)

    @classmethod
    def from_artifact(cls, artifact: Artifact, model: nn.Module) -> "Certificate":
        info: dict[str, Any] = artifact.info["certificate"]
        network = private_copy(model)
        _load_state(network, to_tensors(artifact.arrays, "prior/"))
        mean, std = (
            {n: t.to(device_of(network)) for n, t in to_tensors(artifact.arrays, prefix).items()}
            for prefix in ("mean/", "std/")
        )
        names = [name for name, _ in network.named_parameters() if name in mean]
        centre = {name: network.get_parameter(name).detach() for name in names}
        beside = info["prior_test_set_bound"]
        return cls(
            **{name: info[name] for name in NUMBERS},
            settings=CertifySettings(**info["settings"]),
            posterior=StochasticNet(network, Gaussian({name: mean[name] for name in names}, std)),
            prior_family=PriorFamily(centre, **info["family"]),
            prior_indices=info["prior_indices"],
            example_hashes=artifact.arrays["example_hashes"],
            prior_test_set_bound=beside and HeldOutBound(**beside),
        )

    def verify(self, data: Any, draws: int | None = None, seed: int | None = None) -> Verification:
        """Check this certificate again from the data, or raise VerificationError."""
        return verify(self, data, draws, seed)


@torch.no_grad()
def _load_state(model: nn.Module, saved: dict[str, Tensor]) -> None:
    state = model_state(model)
    shapes = [{(n, t.shape, t.dtype) for n, t in tensors.items()} for tensors in (state, saved)]
    if different := sorted({name for name, *_ in shapes[0] ^ shapes[1]}):
        raise ModelError(
            f"The certificate is for another architecture: {', '.join(different[:6])} differ."
        )
    for name, tensor in state.items():
        tensor.copy_(saved[name])
