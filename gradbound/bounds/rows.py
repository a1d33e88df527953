"""Measurements to rows of results.csv: one for each λ and bound, with the parts kept apart."""

import math
from collections.abc import Iterator
from typing import Any

from gradbound.bounds import logspace, risk, whole
from gradbound.bounds.complexity import Complexity, Setting, complexities
from gradbound.bounds.kinds import CERTIFICATE, ESTIMATE
from gradbound.bounds.posterior_gradient import PosteriorMeasurement, posterior_gradient_bound
from gradbound.bounds.whole import Candidate

# Raise it when a formula here or below changes: runs are then recomputed from their stages.
BOUNDS_VERSION = 1
Row = dict[str, Any]


def _value(value: float, empirical: float) -> Row:
    return {
        "empirical": empirical,
        "value": value,
        "log10_value": logspace.log(value) / logspace.LOG_10,
        "log10_gap": logspace.log(value - empirical) / logspace.LOG_10,
    }


def _posterior_parts(q: Candidate, delta: float) -> Row:
    return {
        "empirical": q.loss,
        "empirical_error": q.loss_error,
        "kl": q.kl,
        "confidence_term": -math.log(delta),
        "posterior_std": q.std,
    }


def _theorem_2_1(complexity: Complexity, q: Candidate | None, lam: float, delta: float) -> Row:
    row = {
        "kind": complexity.kind,
        "note": complexity.note,
        "log10_complexity": complexity.log10_value,
        "largest_share": complexity.largest_share,
    }
    if q is None or complexity.log_value is None:
        return row
    log_gap = whole.log_gap(complexity.log_value, q.kl, lam, delta)
    log_value = whole.log_whole_bound(q.loss, log_gap)
    logs = {"log10_gap": log_gap / logspace.LOG_10, "log10_value": log_value / logspace.LOG_10}
    return row | _posterior_parts(q, delta) | logs | {"value": logspace.exp(log_value)}


def _germain(setting: Setting, candidates: list[Candidate], delta: float) -> Row:
    if setting.lam != setting.m:
        return {"kind": ESTIMATE, "note": "λ is outside the corollary's range, λ = m"}
    prior_max = float(setting.summary.per_draw["max_loss"].max())
    q = whole.best_for_germain(candidates, prior_max, setting.m, delta)
    value = whole.germain(q.loss, q.kl, max(prior_max, q.max_loss), setting.m, delta)
    return {"kind": ESTIMATE} | _posterior_parts(q, delta) | _value(value, q.loss)


def prior_rows(setting: Setting, candidates: list[Candidate], delta: float) -> Iterator[Row]:
    """Without `candidates` there is no posterior, and the rows hold complexity terms only."""
    shared: Row = {"lam": setting.lam}
    if setting.has_gradients:
        shared |= setting.summary.exceedances(setting.lam)
    q = whole.best_for_theorem_2_1(candidates, setting.lam) if candidates else None
    for name, complexity in complexities(setting).items():
        yield shared | {"bound": name} | _theorem_2_1(complexity, q, setting.lam, delta)
    if candidates:
        yield shared | {"bound": "germain"} | _germain(setting, candidates, delta)


def dziugaite_roy_row(measured: dict[str, Any], m: int, delta: float, delta_mc: float) -> Row:
    upper = risk.monte_carlo_upper(measured["empirical"], measured["draws"], delta_mc)
    value = risk.dziugaite_roy(upper, measured["kl"], measured["j"], m, delta)
    return _value(value, measured["empirical"]) | {
        "bound": "dziugaite_roy",
        "kind": CERTIFICATE,
        "loss": "0-1",
        "empirical_upper": upper,
        "kl": measured["kl"],
        "confidence_term": risk.dziugaite_roy_confidence_term(measured["j"], m, delta),
        "confidence": max(0.0, 1 - delta - delta_mc),
        "prior_variance": risk.DZIUGAITE_ROY_C * math.exp(-measured["j"] / risk.DZIUGAITE_ROY_B),
        "posterior_draws": measured["draws"],
        "held_out": measured["held_out"],
    }


def gradient_row(measured: dict[str, Any], delta: float) -> Row:
    bound = posterior_gradient_bound(PosteriorMeasurement(**measured["measurement"]), delta)
    return _value(bound.value, bound.empirical) | {
        "bound": "posterior_gradient",
        "kind": bound.kind,
        "lam": bound.lam,
        "log10_complexity": logspace.log(bound.gradient + bound.label) / logspace.LOG_10,
        "kl": bound.kl,
        "confidence_term": bound.confidence_term,
        "posterior_t": bound.gradient,
        "posterior_r": bound.label,
        "posterior_phi": bound.log_mgf,
        "held_out": measured["held_out"],
    }


def certificate_rows(measured: dict[str, Any]) -> Iterator[Row]:
    certificate, settings = measured["certificate"], measured["certificate"]["settings"]
    shared = {"kind": CERTIFICATE, "loss": "0-1", "m": certificate["n"]}
    yield (
        shared
        | _value(certificate["risk_bound"], certificate["empirical_risk"])
        | {
            "bound": f"pac_bayes_{settings['inequality']}",
            "delta": settings["delta"],
            "empirical_upper": certificate["empirical_upper"],
            "kl": certificate["kl"],
            "confidence": measured["confidence"],
            "posterior_draws": certificate["draws"],
            "held_out": measured["held_out"],
        }
    )
    if beside := certificate["prior_test_set_bound"]:
        yield (
            shared
            | _value(beside["risk_bound"], beside["errors"] / beside["n"])
            | {
                "bound": "prior_test_set",
                "note": "for the prior's mean network, with its own δ",
                "delta": beside["delta"],
                "confidence": 1 - beside["delta"],
            }
        )
