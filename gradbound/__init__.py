"""Gradient-norm PAC-Bayes bounds and risk certificates for PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradbound.api.gradient_bound import gradient_bound
    from gradbound.api.probes import probe, probe_prior
    from gradbound.bounds.binary_kl import kl_inverse
    from gradbound.errors import GradboundError
    from gradbound.posteriors.certifying.certificate import Certificate
    from gradbound.posteriors.certifying.held_out import test_set_bound
    from gradbound.posteriors.certifying.procedure import certify
    from gradbound.report.results import load_results

# Importing torch takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "Certificate": "posteriors.certifying.certificate",
    "GradboundError": "errors",
    "certify": "posteriors.certifying.procedure",
    "gradient_bound": "api.gradient_bound",
    "kl_inverse": "bounds.binary_kl",
    "load_results": "report.results",
    "probe": "api.probes",
    "probe_prior": "api.probes",
    "test_set_bound": "posteriors.certifying.held_out",
}
__all__ = [
    "Certificate",
    "GradboundError",
    "certify",
    "gradient_bound",
    "kl_inverse",
    "load_results",
    "probe",
    "probe_prior",
    "test_set_bound",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradbound' has no attribute {name!r}")
    return getattr(import_module(f"gradbound.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
