"""Carrying out one run: its stages, then its bounds, then its record."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from gradbound.bounds import rows as bound_rows
from gradbound.bounds.complexity import Setting, theorem_3_6_by_draws
from gradbound.bounds.draws import summarise
from gradbound.bounds.rows import BOUNDS_VERSION, Row
from gradbound.bounds.whole import Candidate
from gradbound.measure.layers import linear_weight_count
from gradbound.pipeline.posterior_stage import measured_posterior, posterior_stage
from gradbound.pipeline.prior_stage import prior_stages, probed_blocks
from gradbound.pipeline.run import NEED_SGD
from gradbound.pipeline.training import curve_points, tracking_stages, trained, training_stage
from gradbound.pipeline.workbench import Workbench
from gradbound.store.files import digest, read_info
from gradbound.store.records import Record
from gradbound.store.stages import STAGE_VERSIONS, Stage, Store

ORIGIN_KEYS = ("device", "hardware", "threads", "commit", "versions")


@dataclass(frozen=True)
class Identity:
    """Runs that differ only in the seed share a `setting_id`. Each set of λ has its own record."""

    setting_id: str
    run_id: str
    record_name: str


def stages_of(bench: Workbench) -> list[Stage]:
    run = bench.run
    return [
        *([training_stage(bench)] if run.train else []),
        *tracking_stages(bench).values(),
        *prior_stages(bench),
        *([posterior_stage(bench)] if run.posterior else []),
    ]


def identify(bench: Workbench) -> Identity:
    run, labels = bench.run, bench.run.labels
    stages = [
        [s.name, STAGE_VERSIONS[s.name], s.inputs | {"seed": None, "solution": None}]
        for s in stages_of(bench)
    ]
    names = [labels.experiment, labels.profile, run.dataset.name, run.model.name]
    setting_id = digest([names, asdict(labels.reading), stages, bench.m, run.delta, BOUNDS_VERSION])
    run_id = digest([setting_id, run.seed])[:16]
    rows = digest([run.lambdas(bench.m), run.bounds])[:6]
    return Identity(setting_id[:16], run_id, f"{run_id}-{rows}")


def heading(bench: Workbench, identity: Identity) -> Record:
    """What is known of a run before it has run."""
    run = bench.run
    return {
        "run_id": identity.run_id,
        "setting_id": identity.setting_id,
        "description": run.describe(),
        "labels": asdict(run.labels),
        "config": run.config() | {"lam": run.lam, "bounds": run.bounds},
    }


def _prior_results(bench: Workbench, store: Store, candidates: list[Candidate]) -> Record:
    run, lams = bench.run, bench.run.lambdas(bench.m)
    summary = summarise(probed_blocks(bench, store), lams, bench.m)
    linear = bench.model_fact("kd", lambda: linear_weight_count(bench.new_model()))
    settings = [
        Setting(summary, lam, bench.m, run.variance, linear if run.variance else None)
        for lam in lams
    ]
    rows = [
        row
        for setting in settings
        for row in bound_rows.prior_rows(setting, candidates, run.delta)
        if run.bounds is None or row["bound"] in run.bounds
    ]
    last = settings[-1]
    by_draws = theorem_3_6_by_draws(last) if last.has_gradients and last.lam <= last.m else {}
    return {
        "rows": rows,
        "statistics": summary.statistics(),
        "by_draws": {"lam": last.lam, "log10_complexity": list(by_draws.items())},
    }


def _posterior_rows(bench: Workbench, measured: dict[str, Any]) -> list[Row]:
    run: Any = bench.run
    if run.posterior_name == "dziugaite_roy":
        return [bound_rows.dziugaite_roy_row(measured, bench.m, run.delta, run.posterior.delta_mc)]
    if run.posterior_name == "gradient":
        return [bound_rows.gradient_row(measured, run.delta)]
    return list(bound_rows.certificate_rows(measured)) if "certificate" in measured else []


def _origins(bench: Workbench, store: Store) -> list[Record]:
    """Where each stage was computed and how long it took, the prior's blocks summed."""
    merged: dict[str, Record] = {}
    for stage in stages_of(bench):
        if store.path(stage).exists():
            origin = read_info(store.path(stage))["origin"]
            where = {"stage": stage.name} | {key: origin[key] for key in ORIGIN_KEYS}
            entry = merged.setdefault(digest(where), where | {"key": stage.key, "seconds": 0.0})
            entry["seconds"] += origin["seconds"]
    return list(merged.values())


def execute(bench: Workbench, store: Store) -> Record:
    run = bench.run
    training = trained(bench, store).info if run.train else {}
    diverged = training.get("diverged", False)
    measured: dict[str, Any] = {}
    if run.posterior and not (diverged and run.posterior_name in NEED_SGD):
        measured = measured_posterior(bench, store).info
    record: Record = {"rows": [], "statistics": {}}
    if tracking_stages(bench):
        record["curves"] = list(curve_points(bench, store))
    if run.prior:
        candidates = [Candidate(**candidate) for candidate in measured.get("candidates", [])]
        record |= _prior_results(bench, store, candidates)
    rows = record["rows"] + (_posterior_rows(bench, measured) if measured else [])
    notes = [bench.source.note, measured.get("note")]
    if diverged:
        notes.append(f"training diverged by epoch {len(training['history'])}")

    def count_parameters() -> int:
        return sum(parameter.numel() for parameter in bench.new_model().parameters())

    return (
        heading(bench, identify(bench))
        | record
        | {
            "status": "diverged" if diverged else "done",
            "m": bench.m,
            "classes": bench.source.num_classes,
            "parameters": bench.model_fact("parameters", count_parameters),
            "scores": training.get("scores", {}),
            "rows": [{k: v for k, v in row.items() if v not in (None, "")} for row in rows],
            "note": "; ".join(filter(None, notes)),
            "certificate": measured.get("text"),
            "origins": _origins(bench, store),
            "finished": datetime.now(UTC).isoformat(),
        }
    )
