"""A certificate as users meet it: how it reads, and how it is saved, loaded and verified."""

import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradbound.adapt.copying import private_copy
from gradbound.adapt.interface import Interface, interface_of, set_interface
from gradbound.adapt.sample import group_ids
from gradbound.adapt.standardisation import Standardisation
from gradbound.bounds.risk import rounded_up
from gradbound.certificates.counting import Count, class_lines
from gradbound.certificates.held_out import HeldOutBound
from gradbound.certificates.one_network import DrawnNetwork
from gradbound.certificates.record import CertificateRecord
from gradbound.certificates.routes import saved_settings
from gradbound.certificates.settings import InitialisationSettings
from gradbound.certificates.verification import Verification, verify
from gradbound.errors import ModelError, SettingError, StoreError
from gradbound.gaussian.fit import PriorFamily
from gradbound.gaussian.net import Gaussian, StochasticNet
from gradbound.runtime import device_of, model_state, to_arrays, to_tensors
from gradbound.safeguards.constants import Accounts
from gradbound.store.files import Artifact, load_artifact, save_artifact
from gradbound.store.migrate import upgraded_certificate

NUMBERS = (
    *("risk_bound", "kl", "n", "grouped", "draws", "empirical_risk", "empirical_upper", "seed"),
    *("repeats", "discounted", "held_out_error", "baseline_error", "prior_indices"),
)
TEST_SET_BOUNDS = {
    "test_set_bound": "the same predictor",
    "prior_test_set_bound": "the prior's mean network",
}
PRIOR_DESCRIPTIONS = {
    "fresh": "a fresh initialisation that saw no data",
    "learnt": "learnt on a random share of the data, which is not counted in n",
    "independent": "the given weights, declared independent of the data",
    "initialisation": "the model's own initialisation, as in Dziugaite and Roy (2017)",
}
# A bound this far above the empirical risk, or an empirical risk this high, gets advice.
WIDE_GAP, HIGH_RISK = 0.05, 0.25


def beside_lines(risk_bound: float, whose: str, beside: HeldOutBound | None) -> list[str]:
    """Describe a test-set bound that stands beside another bound."""
    if beside is None:
        return []
    tighter = ", which is tighter" if beside.risk_bound < risk_bound else ""
    return [
        f"Beside it, with its own δ, the test-set bound of {whose}{tighter}:",
        f"  {beside.headline()}",
    ]


@dataclass(frozen=True, repr=False, kw_only=True)
class Certificate(CertificateRecord):
    """With probability `confidence`, the 0-1 risk is at most `risk_bound`.

    That is the risk of the stochastic net `posterior` or, with deterministic=True, of `network`.
    `n` counts the examples that the prior never saw, or their groups if they are `grouped`. `kl` is
    KL(q‖p). `empirical_risk` is the error on those examples, measured with `draws` weight draws,
    and `empirical_upper` is its upper confidence limit. `baseline_error` is that of always guessing
    the commonest class. `repeats` counts the examples that equal an earlier one. `discounted` of
    them may be copies, and the bound holds without them too.
    """

    @cached_property
    def network(self) -> nn.Module:
        """The ordinary module that a deterministic certificate covers, in eval mode."""
        if self.drawn is None:
            raise SettingError(
                "This certificate covers the stochastic net in .posterior, and no single network. "
                "Certify with deterministic=True for one."
            )
        return self.posterior.ordinary_module(self.drawn.weights)

    @property
    def unit_name(self) -> str:
        """What `n` counts."""
        return "groups" if self.grouped else "examples"

    def __repr__(self) -> str:
        risk = f"{self.empirical_risk:.4g}"
        covers = "the retrained network in .network, not the weights passed in"
        divergence = "ln(q/p)"
        if self.settings.is_held_out and not self.settings.trains_on_a_share:
            covers = "the network in .network, which has the weights that were passed in"
        elif not self.drawn:
            covers = "the retrained stochastic net in .posterior, not the weights passed in"
            risk += f", at most {rounded_up(self.empirical_upper)} ({self.draws:,} weight draws)"
            divergence = "KL"
        lines = [
            f"0-1 risk ≤ {rounded_up(self.risk_bound)} with confidence {self.confidence:.12g} "
            f"({self.kind}; inequality: {self.settings.inequality})",
            f"It covers {covers}.",
            f"  sample          n = {self.n:,} {self.unit_name}, taken to be independent",
            f"  empirical risk  {risk}",
            *self._origin(divergence),
            *(f"  {line}" for line in (*self.assumptions(), *self.ledger)),
        ]
        if self.held_out_error is not None:
            lines.append(f"  held-out error  {self.held_out_error:.4g}")
        lines += class_lines(
            self.risk_bound, self.per_class, self.confidence, self.baseline_error, self.grouped
        )
        for name, whose in TEST_SET_BOUNDS.items():
            lines += beside_lines(self.risk_bound, whose, getattr(self, name))
        return "\n".join([*lines, *self._advice()])

    def _origin(self, divergence: str) -> list[str]:
        settings = self.settings
        if not settings.is_held_out:
            return [
                f"  {divergence:<16}{self.divergence:z,.1f} nats",
                f"  prior           {PRIOR_DESCRIPTIONS[settings.prior]}",
            ]
        if settings.trains_on_a_share:
            return [f"  trained on      a random {settings.prior_share:.0%} of the data, not in n"]
        return [f"  network         {PRIOR_DESCRIPTIONS[settings.prior]}"]

    def assumptions(self) -> list[str]:
        """List what was declared, paid for, or read in a particular way."""
        lines = self.accounts.lines()
        if self.grouped:
            lines.append("the risk is the error on a random example of a new group")
        if self.settings.natural_repeats:
            lines.append(f"equal and nearly equal {self.unit_name} were declared independent")
        if self.repeats:
            how = "are taken off n" if self.discounted else "count as independent"
            lines.append(f"{self.repeats:,} {self.unit_name} equal an earlier one, and {how}")
        if interface_of(self.posterior.model).one_logit:
            lines.append("the model's one logit means class 1 where it is above 0")
        if self.posterior.standardisation:
            lines.append("it takes raw inputs, and scales them by the saved mean and std")
        return lines

    def _advice(self) -> list[str]:
        settings, gap = self.settings, self.risk_bound - self.empirical_risk
        if isinstance(settings, InitialisationSettings):
            return []
        remedies = ['method="tightest"'] if settings.method == "pac_bayes" else []
        if settings.independent:
            remedies.append("better fixed features")
        else:
            remedies.append("fixed features (freeze a backbone and declare it in `independent`)")
        is_wide = gap > max(WIDE_GAP, self.empirical_risk)
        if is_wide and settings.is_held_out:
            cause, remedies = "the margin for so small a sample", [f"more {self.unit_name}"]
        elif is_wide:
            cause = "the price of the weights"
            remedies += ["a smaller net", f"more {self.unit_name}"]
        elif self.empirical_risk > HIGH_RISK:
            cause = "the net's own error"
            remedies.append("more prior_epochs" if settings.trains_on_a_share else "more epochs")
        else:
            return []
        advice = f"Most of the bound is {cause}. Try {', or '.join(remedies)}."
        return [advice, "Count what you try in `choices`."]

    def to_artifact(self) -> Artifact:
        """Return the arrays and numbers that are saved (docs/store.md)."""
        family, net, drawn = self.prior_family, self.posterior, self.drawn
        arrays = (
            to_arrays(model_state(net.model), "prior/")
            | to_arrays(net.q.mean, "mean/")
            | to_arrays(net.q.std, "std/")
            | to_arrays(drawn.weights if drawn else {}, "network/")
            | {"example_hashes": self.example_hashes}
        )
        if self.input_hashes is not None:
            arrays["input_hashes"] = self.input_hashes
        if scale := net.standardisation:
            arrays |= {"input_mean": scale.mean, "input_std": scale.std}
        parts = {name: getattr(self, name) for name in (*TEST_SET_BOUNDS, "settings", "accounts")}
        info = {name: getattr(self, name) for name in NUMBERS} | {
            **{name: part and asdict(part) for name, part in parts.items()},
            "family": {
                key: getattr(family, key) for key in ("unit", "groups", "step", "low", "high")
            },
            "classes": list(map(asdict, self.classes)),
            "interface": asdict(interface_of(net.model)),
            "drawn": drawn and {"number": drawn.number, "log_ratio": drawn.log_ratio},
        }
        return Artifact(arrays, {"certificate": info})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the numbers, the prior and the posterior to one safetensors file."""
        save_artifact(Path(path), self.to_artifact())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: nn.Module, *, groups: Any = None
    ) -> "Certificate":
        """Read a saved certificate. `model` gives the architecture, and is left as it is.

        The file holds no IDs of groups. Give them again if it is to serve `checkpoint_bound`.
        """
        certificate = cls.from_artifact(saved_certificate(Path(path)), model)
        return replace(certificate, group_ids=group_ids(groups, "groups"))

    @classmethod
    def from_artifact(cls, artifact: Artifact, model: nn.Module) -> "Certificate":
        info, arrays = upgraded_certificate(artifact).info["certificate"], artifact.arrays
        network = set_interface(private_copy(model), Interface.from_json(info["interface"]))
        load_state(network, to_tensors(arrays, "prior/"))
        names = [name for name, _ in network.named_parameters() if f"mean/{name}" in arrays]

        def weights(prefix: str) -> dict[str, Tensor]:
            return {n: torch.tensor(arrays[prefix + n], device=device_of(network)) for n in names}

        centre = {name: network.get_parameter(name).detach() for name in names}
        scaled = "input_mean" in arrays
        scale = Standardisation(arrays["input_mean"], arrays["input_std"]) if scaled else None
        drawn = info["drawn"]
        plain = {name: info[name] for name in NUMBERS}
        plain |= {
            name: HeldOutBound.from_json(info[name]) for name in TEST_SET_BOUNDS if info[name]
        }
        return cls(
            **plain,
            settings=saved_settings(info["settings"], info["grouped"]),
            classes=tuple(Count(**count) for count in info["classes"]),
            posterior=StochasticNet(network, Gaussian(weights("mean/"), weights("std/")), scale),
            prior_family=PriorFamily(centre, **info["family"]),
            example_hashes=arrays["example_hashes"],
            accounts=Accounts(**info["accounts"]),
            input_hashes=arrays.get("input_hashes"),
            drawn=drawn and DrawnNetwork(**drawn, weights=weights("network/")),
        )

    def verify(
        self,
        data: Any,
        draws: int | None = None,
        seed: int | None = None,
        *,
        groups: Any = None,
        held_out: Any = None,
        held_out_groups: Any = None,
    ) -> Verification:
        """Check this certificate again from the data, or raise VerificationError.

        `data` must hold the certificate's examples, in any order, and `groups` their IDs if it has
        any. `draws` and `seed` are for the fresh weight draws; by default they are as many as
        before and at least 2,000, from a new seed. The held-out error and its test-set bound need
        `held_out`. Without it, the result lists them as `unchecked`.
        """
        return verify(self, data, groups, draws, seed, held_out, held_out_groups)


def saved_certificate(path: Path) -> Artifact:
    """Read a file that must hold a certificate."""
    if not path.is_file():
        raise StoreError(f"There is no certificate at {path}.")
    artifact = load_artifact(path)
    if "certificate" not in artifact.info:
        raise StoreError(f"{path} is a gradbound file, but not a certificate.")
    return artifact


@torch.no_grad()
def load_state(model: nn.Module, saved: dict[str, Tensor]) -> None:
    """Load every parameter and buffer. They must match in name, shape and type."""
    state = model_state(model)
    shapes = [{(n, t.shape, t.dtype) for n, t in tensors.items()} for tensors in (state, saved)]
    if different := sorted({name for name, *_ in shapes[0] ^ shapes[1]}):
        raise ModelError(
            f"The certificate is for another architecture: {', '.join(different[:6])} differ."
        )
    for name, tensor in state.items():
        tensor.copy_(saved[name])
