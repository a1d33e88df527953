"""Checking a certificate's file against a whole data set, as `gradbound-verify` does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.adapt.copying import dtype_of, private_copy
from gradbound.adapt.examples import Examples
from gradbound.adapt.sample import Sample
from gradbound.adapt.standardisation import Standardisation
from gradbound.adapt.user_data import as_examples
from gradbound.certificates.certificate import Certificate
from gradbound.certificates.checkpoint import CheckpointBound
from gradbound.certificates.counting import Predictions, duplicates
from gradbound.certificates.learnt_prior import split_indices
from gradbound.certificates.statement import refuse_contradicted, require_equal
from gradbound.certificates.testing import against_held_out
from gradbound.certificates.verification import Verification, require_same_bound, scaled
from gradbound.errors import VerificationError
from gradbound.runtime import model_state
from gradbound.store.files import Artifact


@dataclass(frozen=True)
class Materials:
    """The model and the data that the reviewer has, none of which comes from the file.

    `initial` is the model as its constructor makes it from the certificate's seed, and `model` has
    any weights that were given. `scale` is by the test split. `made_with` holds the inputs of the
    run that wrote the file, and is empty if it was saved from Python. If the model `is_fixed`, it
    builds all of its own tensors.
    """

    initial: nn.Module
    model: nn.Module
    train: Examples
    test: Examples
    scale: Standardisation
    made_with: dict[str, Any]
    is_fixed: bool


@dataclass(frozen=True)
class Review:
    """A bound that passed, what was `checked` of it, and what had to be `trusted`."""

    bound: Certificate | CheckpointBound
    checked: list[str]
    trusted: list[str]


def _check_standardisation(certificate: Certificate, expected: Standardisation) -> None:
    """A file without a mean and std gets the test split's, and one with them must hold those."""
    net = certificate.posterior
    saved = net.standardisation = net.standardisation or expected
    if not (np.allclose(saved.mean, expected.mean) and np.allclose(saved.std, expected.std)):
        raise VerificationError("The saved mean and std are not those of the test split.")


def _as_sample(certificate: Certificate, *splits: Examples) -> Sample:
    net = certificate.posterior
    batches = [replace(split, x=split.x.to(dtype_of(net.model))) for split in splits]
    ids = [split.groups.cpu().numpy() for split in splits if split.groups is not None]
    return Sample(scaled(net, batches), np.concatenate(ids) if ids else None)


def _bound_units(certificate: Certificate, count: int) -> np.ndarray:
    settings = certificate.settings
    if not (settings.trains_on_a_share and settings.prior_share):
        return np.arange(count)
    return split_indices(count, settings.prior_share, certificate.seed)[1]


def _check_sample(certificate: Certificate, sample: Sample, is_in_order: bool) -> None:
    """A bound on some of the examples would be false if they had been picked."""
    units = _bound_units(certificate, sample.n)
    if len(units) != certificate.n:
        raise VerificationError(
            f"The certificate counts {certificate.n:,} {certificate.unit_name}, but this data "
            f"gives {len(units):,}. It must be the same data, with the same dataset.group."
        )
    is_checked = is_in_order and certificate.settings.trains_on_a_share
    if is_checked and not np.array_equal(sample.unit_hashes()[units], certificate.example_hashes):
        raise VerificationError("The bound's examples are not those that its seed sets aside.")


def _differ(saved: Tensor, own: Tensor) -> bool:
    """Another processor rounds a computed tensor in proportion to its largest entry."""
    largest = float(own.nan_to_num(0, 0, 0).abs().max()) if own.numel() else 0.0
    return not torch.allclose(saved, own, rtol=0, atol=1e-6 + 1e-5 * largest)


def _differing_tensors(certificate: Certificate, given: Materials) -> list[str]:
    """List the prior's tensors that should be the model's own and are not, beyond rounding."""
    names, built = set(certificate.accounts.declared), given.model
    if certificate.settings.prior == "initialisation":
        names, built = names | set(certificate.prior_family.mean), given.initial
    if certificate.settings.trains_on_a_share:
        names -= certificate.prior_family.mean.keys()
    saved = model_state(certificate.posterior.model)
    return [
        name
        for name, own in model_state(built).items()
        if name in names and _differ(saved[name].double(), own.detach().double())
    ]


def _trusted(certificate: Certificate, differing: list[str], is_in_order: bool) -> list[str]:
    settings = certificate.settings
    trained, is_split = "network" if settings.is_held_out else "prior", settings.trains_on_a_share
    conditions = {
        f"the {certificate.unit_name} are an i.i.d. sample": True,
        f"the number of results to choose from was at most {settings.choices:,}": True,
        f"the {trained} was trained on its own share of the examples alone": is_split,
        "that share was drawn at random": is_split and not is_in_order,
        "the saved Monte Carlo estimate, as far as fresh draws can tell": not certificate.drawn,
        f"{len(differing)} of the prior's tensors, which the model does not build": differing,
        "what is declared independent never saw the examples": settings.independent
        or settings.prior == "independent",
    }
    return [line for line, applies in conditions.items() if applies]


def _checkpoint_error(bound: CheckpointBound, test: Examples) -> float:
    network = private_copy(bound.network, keep_precision=True)
    examples = replace(as_examples((test.x, test.y), network), groups=test.groups)
    found, saved, again = Predictions.of(network, examples), bound.test_set_bound, bound.restated()
    ids = None if test.groups is None else test.groups.cpu().numpy()
    if saved and again.test_set_bound:
        require_equal("n of the test-set bound", saved.n, found.n)
        require_equal("unit of the test-set bound", saved.grouped, test.groups is not None)
        copies = duplicates(Sample([examples], ids), bound.natural_repeats)[0]
        require_equal("number of duplicates in the test split", saved.discounted, copies)
        require_same_bound(saved, again.test_set_bound)
        found.confirm(saved.errors, saved.classes)
    refuse_contradicted(bound.risk_bound, found.errors / found.n, found.n)
    return found.errors / found.n


def _measured(what: str, found: Verification, certificate: Certificate) -> str:
    if certificate.drawn:
        return f"{what}, which is {found.empirical_risk:.4g}"
    return (
        f"that {found.draws:,} fresh draws do not contradict {what}: they give "
        f"{found.empirical_risk:.4g}, and at least {found.empirical_lower:.4g}"
    )


def review(artifact: Artifact, given: Materials, draws: int | None, seed: int | None) -> Review:
    """Raise VerificationError on any difference."""
    checkpoint, is_in_order, test = None, bool(given.made_with), given.test
    if "checkpoint" in artifact.info:
        checkpoint = CheckpointBound.from_artifact(artifact, given.model)
    certificate = (
        checkpoint.certificate if checkpoint else Certificate.from_artifact(artifact, given.model)
    )
    if given.made_with.get("standardise") or certificate.posterior.standardisation:
        _check_standardisation(certificate, given.scale)
    if (differing := _differing_tensors(certificate, given)) and given.is_fixed:
        raise VerificationError(f"The saved {differing[0]} is not the one that the model builds.")

    # A file of the user's own examples is split in two when it is read.
    uses_all = not is_in_order and len(_bound_units(certificate, given.train.n)) < certificate.n
    sample = _as_sample(certificate, given.train, *([test] if uses_all else []))
    _check_sample(certificate, sample, is_in_order)
    examples = sample.examples()
    found = certificate.verify((examples.x, examples.y), draws, seed, groups=sample.ids)
    checked = ["the prior's scales, the divergence from it, and the arithmetic"]
    if certificate.settings.prior in ("fresh", "initialisation") and not differing:
        checked.append("the prior's mean")
    counted = f"the error on all {certificate.n:,} {certificate.unit_name}"
    checked.append(_measured(counted, found, certificate))
    trusted = _trusted(certificate, differing, is_in_order)
    if checkpoint:
        require_equal("number of unlabelled inputs", checkpoint.n, test.n)
        found = checkpoint.verify_disagreement(test.x, seed, groups=test.groups)
        error = _checkpoint_error(checkpoint, test)
        checked += [
            _measured("the disagreement", found, certificate),
            f"the checkpoint's error on the test split, which is {error:.4g}",
        ]
        trusted += [
            f"the number of checkpoints to choose from was at most {checkpoint.choices:,}",
            "the checkpoint was not trained on the test split",
        ]
    if uses_all:
        certificate = replace(certificate, held_out_error=None, test_set_bound=None)
    else:
        # What a run's file holds of the test split must be borne out. Any other's is replaced.
        certificate = against_held_out(
            certificate, sample, _as_sample(certificate, test), is_in_order
        )
        error = certificate.held_out_error or 0.0
        whose = "the second network's" if checkpoint else "the"
        checked.append(f"{whose} error on the test split, which is {error:.4g}")
    return Review(checkpoint or certificate, checked, trusted)
