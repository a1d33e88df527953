"""A certificate carried over to another network, by how often the two disagree.

For any predictors f and g, R(f) ≤ R(g) + P[f(x) ≠ g(x)], and the last term needs no labels.
"""

import itertools
import math
import os
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.adapt.copying import private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import Interface, set_interface
from gradbound.adapt.sample import Sample, group_ids, in_order
from gradbound.adapt.user_data import adapt_to, encoded, read_batches
from gradbound.bounds.binary_kl import kl_inverse_lower
from gradbound.bounds.kinds import CERTIFICATE
from gradbound.bounds.risk import binomial_upper, rounded_up
from gradbound.certificates.certificate import (
    Certificate,
    beside_lines,
    load_state,
    saved_certificate,
)
from gradbound.certificates.counting import Count, Predictions, class_lines, close_calls
from gradbound.certificates.held_out import HeldOutBound, upper_limit
from gradbound.certificates.record import random_part
from gradbound.certificates.statement import FALSE_ALARM, LedgerEntry, require_equal
from gradbound.certificates.verification import Verification, refusals_refute, scaled, selected
from gradbound.checks import COUNT, PROBABILITY
from gradbound.errors import DataError, StoreError, VerificationError
from gradbound.gaussian.monte_carlo import estimate_risk
from gradbound.gaussian.net import StochasticNet
from gradbound.measure.chunks import chunk_size, in_chunks
from gradbound.runtime import isolated, model_state, to_arrays, to_tensors
from gradbound.safeguards.model import check_model
from gradbound.safeguards.repeats import discounted
from gradbound.safeguards.task import Needs, Task
from gradbound.safeguards.validation import refuse_shared_groups, validate
from gradbound.store.files import Artifact, digest, save_artifact
from gradbound.store.migrate import upgraded_certificate

NUMBERS = ("risk_bound", "disagreements", "n", "grouped", "delta", "choices", "natural_repeats")
# No class has this index, so a prediction from NaN logits disagrees with every other.
_NO_CLASS = -1


class _Labelled:
    """The inputs as the certified predictor takes them, labelled with the checkpoint's classes.

    `close` marks those of the latest reading that rounding could turn.
    """

    def __init__(self, checkpoint: nn.Module, certified: nn.Module, unlabelled: Any) -> None:
        self._checkpoint, self._certified, self._data = checkpoint, certified, unlabelled
        first = next(iter(adapt_to(checkpoint, unlabelled, labelled=False)))
        check_model(checkpoint, first)
        self._floats = first.x.dtype if first.x.is_floating_point() else None
        self._size = chunk_size(checkpoint, first)
        self.close: list[np.ndarray] = []

    @torch.no_grad()
    def _classes(self, chunk: Examples) -> Tensor:
        logits = self._checkpoint(chunk.x.clone())
        classes = logits.argmax(1).where(~logits.isnan().any(1), _NO_CLASS)
        return torch.stack([classes, close_calls(logits).long()])

    def __iter__(self) -> Iterator[Examples]:
        self.close = []
        first, second = itertools.tee(read_batches(self._data, labelled=False))
        pairs = encoded(first, self._checkpoint, self._floats), encoded(second, self._certified)
        for own, theirs in zip(*pairs, strict=True):
            classes, close = in_chunks(own, self._classes, self._size)
            self.close.append(close > 0)
            yield Examples(theirs.x, theirs.y.new_tensor(classes))


def _check_inputs(
    certificate: Certificate, inputs: Sample, given: Any, natural_repeats: bool
) -> None:
    """Refuse unlabelled inputs that are not independent, or that the certificate has used."""
    if certificate.input_hashes is None:
        raise DataError(
            "This certificate was saved without the hashes of its inputs, so it cannot be checked "
            "that these inputs are new to it. Certify again."
        )
    seen = int(np.isin(inputs.input_hashes, certificate.input_hashes).sum())
    if seen and not natural_repeats:
        raise DataError(
            f"The certificate used {seen:,} of these {len(inputs):,} inputs. They must be new to "
            "it and to the checkpoint. If they were drawn independently, and are equal only by "
            "chance, say so with natural_repeats=True."
        )
    if certificate.group_ids is not None and inputs.ids is not None:
        refuse_shared_groups(certificate.group_ids, inputs.ids)
    model = certificate.posterior.model
    validate(Task(model, Needs.GUARANTEE, inputs, given=(given,), natural_repeats=natural_repeats))


def _sampled_disagreements(certificate: Certificate, inputs: Sample, seed: int) -> float:
    """Each input gets a weight draw of its own, so the terms are independent."""
    net = certificate.posterior
    network, examples = random_part(net.model, list(net.q.mean), inputs)
    stochastic = StochasticNet(network, net.q)
    count = inputs.n * estimate_risk(stochastic, examples, len(inputs), seed, "disagreement").risk
    return round(count) if inputs.ids is None else count


def _drawn_disagreements(certificate: Certificate, inputs: Sample) -> Predictions:
    net, drawn = certificate.posterior, certificate.drawn
    assert drawn is not None
    return Predictions.of(*random_part(net.model, list(net.q.mean), inputs), drawn.weights)


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointBound:
    """With probability `confidence`, the 0-1 risk of `network` is at most `risk_bound`.

    It disagrees with the predictor of `certificate` on `disagreements` of `n` unlabelled inputs.
    If those are `grouped`, `n` counts the groups, and each adds its share of disagreements.
    """

    risk_bound: float = 1.0
    disagreements: float
    n: int
    grouped: bool = False
    delta: float
    choices: int
    natural_repeats: bool
    certificate: Certificate
    network: nn.Module
    input_hashes: np.ndarray
    test_set_bound: HeldOutBound | None = None
    kind: str = field(default=CERTIFICATE, init=False)

    def __post_init__(self) -> None:
        if not (PROBABILITY.accepts(self.delta) and COUNT.accepts(self.choices)):
            raise VerificationError("The saved δ or number of choices is impossible.")

    @property
    def _pairs(self) -> int:
        # Whatever chose among certificates may have looked at the disagreement too.
        return self.choices * self.certificate.settings.choices

    @property
    def disagreement_upper(self) -> float:
        """The upper confidence limit on the chance that the two disagree."""
        copies = int(discounted(self.input_hashes, self.natural_repeats).sum())
        count = Count(self.disagreements, self.n, copies)
        return upper_limit(count, self.delta / self._pairs, self.grouped)

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        """The certificate's ledger, with a line for the unlabelled inputs."""
        shared = f"{self._pairs:,} results to choose from" if self._pairs > 1 else ""
        entry = LedgerEntry("the unlabelled inputs", self.delta, math.log(self._pairs), shared)
        return (*self.certificate.ledger, entry)

    @property
    def confidence(self) -> float:
        """The probability with which the bound holds."""
        return 1 - sum(entry.delta for entry in self.ledger)

    @property
    def baseline_error(self) -> float | None:
        """The error of always guessing the commonest class, on the certificate's examples."""
        return self.certificate.baseline_error

    @property
    def per_class(self) -> tuple[float, ...]:
        """A bound on each class's error. They hold together, with `confidence` less `delta`.

        All the disagreements might fall in one class, so they are divided by a lower limit on its
        share. It needs a certificate for one network, and examples without groups.
        """
        certificate, bounds = self.certificate, []
        if certificate.grouped or self.grouped:
            return ()
        for own, count in zip(certificate.per_class, certificate.classes, strict=True):
            kept, parts = certificate.n - certificate.discounted, len(certificate.classes)
            others = min(kept, certificate.n - count.n)
            share = 1 - binomial_upper(others, kept, self.delta / (parts * self._pairs))
            bounds.append(min(1.0, own + self.disagreement_upper / share) if share else 1.0)
        return tuple(bounds)

    def restated(self, **changes: Any) -> "CheckpointBound":
        """Compute every bound from the counts, with these changes to the certificate's settings."""
        bound = replace(self, certificate=self.certificate.restated(**changes))
        total = min(1.0, bound.certificate.risk_bound + bound.disagreement_upper)
        delta, choices = round(1 - bound.confidence, 12), bound.certificate.settings.choices
        beside = self.test_set_bound and self.test_set_bound.at(delta, choices)
        return replace(bound, risk_bound=total, test_set_bound=beside)

    def __repr__(self) -> str:
        units = "groups of inputs" if self.grouped else "inputs"
        of_classes = max(0.0, round(self.confidence - self.delta, 12))
        lines = [
            f"0-1 risk ≤ {rounded_up(self.risk_bound)} with confidence {self.confidence:.12g} "
            f"({self.kind})",
            f"It covers the checkpoint as it is, if the unlabelled {units} are independent and new "
            "to it.",
            f"  certified predictor  {rounded_up(self.certificate.risk_bound)}",
            f"  disagreement         {self.disagreements:,.6g} of {self.n:,} {units}, at most "
            f"{rounded_up(self.disagreement_upper)}",
            *(f"  {line}" for line in (*self.certificate.assumptions(), *self.ledger)),
            *class_lines(self.risk_bound, self.per_class, of_classes, self.baseline_error, False),
            *beside_lines(self.risk_bound, "the checkpoint", self.test_set_bound),
        ]
        return "\n".join(lines)

    def to_artifact(self) -> Artifact:
        """Return the certificate's file, with the checkpoint beside it (docs/store.md)."""
        saved, state = self.certificate.to_artifact(), model_state(self.network)
        # NumPy has no bfloat16, and float32 holds it exactly.
        arrays = to_arrays(model_state(private_copy(self.network)), "checkpoint/")
        types = {name: str(t.dtype).removeprefix("torch.") for name, t in state.items()}
        info = {
            "checkpoint": {name: getattr(self, name) for name in NUMBERS} | {"types": types},
            "checkpoint_test_set_bound": self.test_set_bound and asdict(self.test_set_bound),
        }
        hashes = {"unlabelled_hashes": self.input_hashes}
        return Artifact(saved.arrays | arrays | hashes, saved.info | info)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the certificate and the checkpoint's weights to one safetensors file."""
        save_artifact(Path(path), self.to_artifact())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: nn.Module, certified: nn.Module | None = None
    ) -> "CheckpointBound":
        """Read a saved bound into `model`, and its certificate into `certified` if that differs."""
        artifact = saved_certificate(Path(path))
        if "checkpoint" not in artifact.info:
            raise StoreError(f"{path} holds a certificate, but no bound on a checkpoint.")
        return cls.from_artifact(artifact, model, certified)

    @classmethod
    def from_artifact(
        cls, artifact: Artifact, model: nn.Module, certified: nn.Module | None = None
    ) -> "CheckpointBound":
        info, network = upgraded_certificate(artifact).info["checkpoint"], private_copy(model)
        load_state(network, to_tensors(artifact.arrays, "checkpoint/"))
        for name, tensor in model_state(network).items():
            tensor.data = tensor.data.to(getattr(torch, info["types"][name]))
        beside = artifact.info.get("checkpoint_test_set_bound")
        return cls(
            **{name: info[name] for name in NUMBERS},
            certificate=Certificate.from_artifact(
                artifact, model if certified is None else certified
            ),
            network=set_interface(network, Interface()),
            input_hashes=artifact.arrays["unlabelled_hashes"],
            test_set_bound=beside and HeldOutBound.from_json(beside),
        )

    def verify(
        self,
        data: Any,
        unlabelled: Any,
        draws: int | None = None,
        seed: int | None = None,
        *,
        groups: Any = None,
        unlabelled_groups: Any = None,
    ) -> Verification:
        """Check the certificate on `data` and the disagreement, or raise VerificationError.

        It returns the rate of disagreement that it found. What needs the labels of a test split is
        listed as `unchecked`, and `gradbound-verify` checks it.
        """
        second = self.certificate.verify(data, draws, seed, groups=groups)
        unchecked = [f"certificate.{name}" for name in second.unchecked]
        unchecked += ["test_set_bound"] if self.test_set_bound else []
        found = self.verify_disagreement(unlabelled, seed, groups=unlabelled_groups)
        return replace(found, unchecked=tuple(unchecked))

    def verify_disagreement(
        self, unlabelled: Any, seed: int | None = None, *, groups: Any = None
    ) -> Verification:
        """Check only the part that needs no labelled data."""
        certificate, n, ids = self.certificate, len(self.input_hashes), group_ids(groups, "groups")
        require_equal("number of unlabelled inputs", self.n, n)
        require_equal("bound on the checkpoint", self.risk_bound, self.restated().risk_bound)
        if self.grouped != (ids is not None):
            raise VerificationError("Give the unlabelled inputs' groups as the bound had them.")
        with isolated():
            net, checkpoint = certificate.posterior, private_copy(self.network, keep_precision=True)
            ordered = unlabelled if ids is None else in_order(unlabelled)
            labelled = _Labelled(checkpoint, net.model, ordered)
            inputs = selected([scaled(net, labelled)], ids, self.input_hashes, with_labels=False)
            with refusals_refute():
                _check_inputs(certificate, inputs, ordered, self.natural_repeats)
            if certificate.drawn:
                found = _drawn_disagreements(certificate, inputs)
                close = found.close | np.concatenate(labelled.close)[inputs.places]
                replace(found, close=close).confirm(self.disagreements)
                return Verification(found.errors / n, found.errors / n, 1)
            seed = secrets.randbits(62) if seed is None else seed
            rate = _sampled_disagreements(certificate, inputs, seed) / n
        lower = kl_inverse_lower(rate, -math.log(FALSE_ALARM) / n)
        if lower > self.disagreement_upper:
            raise VerificationError(
                f"Fresh draws put the disagreement at {lower:.4g} or more, above the saved limit "
                f"of {self.disagreement_upper:.4g}."
            )
        return Verification(rate, lower, n)


def extend_to_checkpoint(
    model: nn.Module,
    certificate: Certificate,
    unlabelled: Any,
    groups: Any,
    delta: float,
    choices: int,
    natural_repeats: bool,
) -> CheckpointBound:
    """Carry out `gradbound.checkpoint_bound`."""
    checkpoint, ids = private_copy(model, keep_precision=True), group_ids(groups, "groups")
    if certificate.grouped and ids is None:
        raise DataError("The certificate counts groups, so give the groups of these inputs too.")
    if certificate.grouped and certificate.group_ids is None:
        raise DataError(
            "These inputs must come from other groups than the certificate's, whose IDs are not "
            "saved. Give them again: Certificate.load(path, model, groups=…)."
        )
    net, ordered = certificate.posterior, unlabelled if ids is None else in_order(unlabelled)
    inputs = Sample(scaled(net, _Labelled(checkpoint, net.model, ordered)), ids)
    _check_inputs(certificate, inputs, unlabelled, natural_repeats)
    if certificate.drawn:
        count = _drawn_disagreements(certificate, inputs).errors
    else:
        # Each checkpoint gets noise of its own, or one could be tuned to the noise.
        seed = int(digest(certificate.seed, {"classes": inputs.labels})[:15], 16)
        count = _sampled_disagreements(certificate, inputs, seed)
    return CheckpointBound(
        disagreements=count,
        n=inputs.n,
        grouped=ids is not None,
        delta=delta,
        choices=choices,
        natural_repeats=natural_repeats,
        certificate=certificate,
        network=set_interface(checkpoint, Interface()),
        input_hashes=inputs.unit_hashes(with_labels=False),
    ).restated()
