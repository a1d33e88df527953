"""Gradient-norm PAC-Bayes bounds and risk certificates for PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradbound.bounds.binary_kl import kl_inverse
    from gradbound.certificates.certificate import Certificate
    from gradbound.certificates.certify import certify
    from gradbound.certificates.held_out import test_set_bound
    from gradbound.errors import GradboundError
    from gradbound.gradient_bounds import gradient_bound
    from gradbound.probing import probe, probe_prior
    from gradbound.report.results import load_results

# Importing torch takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "Certificate": "certificates.certificate",
    "GradboundError": "errors",
    "certify": "certificates.certify",
    "gradient_bound": "gradient_bounds",
    "kl_inverse": "bounds.binary_kl",
    "load_results": "report.results",
    "probe": "probing",
    "probe_prior": "probing",
    "test_set_bound": "certificates.held_out",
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
