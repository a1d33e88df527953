"""Every kind of posterior, by the name that `posterior=` takes."""

from typing import Any

from gradbound.posteriors.certificate import CertifiedPosterior
from gradbound.posteriors.checkpoint import CheckpointPosterior
from gradbound.posteriors.dziugaite_roy import DziugaiteRoyPosterior
from gradbound.posteriors.gradient import GradientPosterior
from gradbound.posteriors.isotropic import IsotropicPosterior
from gradbound.posteriors.kind import Posterior
from gradbound.posteriors.label_budget import LabelBudgetPosterior

_KINDS: tuple[type[Posterior[Any]], ...] = (
    IsotropicPosterior,
    DziugaiteRoyPosterior,
    GradientPosterior,
    CertifiedPosterior,
    CheckpointPosterior,
    LabelBudgetPosterior,
)
POSTERIORS = {kind.name: kind for kind in _KINDS}
