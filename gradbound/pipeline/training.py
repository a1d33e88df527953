"""The stages that train a model with SGD, and that measure it along the way."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from torch import nn

from gradbound.bounds import logspace
from gradbound.bounds.draws import summarise
from gradbound.measure.losses import LOSSES
from gradbound.measure.runtime import to_arrays
from gradbound.measure.tracking import measure_point
from gradbound.measure.train import evaluate, train
from gradbound.pipeline.workbench import Workbench
from gradbound.store.files import Artifact, load_artifact, save_artifact
from gradbound.store.stages import Stage, Store, load_if_whole

SPLITS = ("train", "test")


def training_stage(bench: Workbench, epochs: int | None = None) -> Stage:
    """The run's training, or the same training stopped after `epochs`."""
    assert bench.run.train is not None
    settings = {k: v for k, v in asdict(bench.run.train).items() if not k.startswith("track")}
    settings |= {} if epochs is None else {"epochs": epochs}
    return Stage("train", bench.identity(*SPLITS) | {"train": settings})


def _covariance(bench: Workbench) -> str | float:
    return bench.run.prior.covariance if bench.run.prior else "diagonal"


def tracking_stages(bench: Workbench) -> dict[int, Stage]:
    """By the number of epochs done. A longer run shares the points of a shorter one."""
    settings = bench.run.train
    if settings is None or settings.track is None:
        return {}
    how = {
        "examples": settings.track_examples,
        "probes": settings.track_probes,
        "covariance": _covariance(bench),
    }
    return {
        epoch: Stage("track", training_stage(bench, epoch).inputs | {"track": how})
        for epoch in (*range(0, settings.epochs, settings.track), settings.epochs)
    }


def _latest_state(bench: Workbench, store: Store, at_most: int) -> Artifact | None:
    """The furthest state to go on from: this run's checkpoint, or a finished shorter run."""
    checkpoint = load_if_whole(store.checkpoint_path(training_stage(bench)))
    if checkpoint and len(checkpoint.info["history"]) <= at_most:
        return checkpoint
    for epochs in range(at_most, 0, -1):
        stage = training_stage(bench, epochs)
        if (momentum := load_if_whole(store.momentum_path(stage))) and (done := store.load(stage)):
            weights = {f"model/{name}": array for name, array in done.arrays.items()}
            return Artifact(weights | momentum.arrays, {"history": done.info["history"]})
    return None


def _run_sgd(bench: Workbench, store: Store, reached: float) -> tuple[nn.Module, list[float]]:
    """Train, and store the missing points among the first `reached` epochs on the way."""
    run, stage, model = bench.run, training_stage(bench), bench.model()
    assert run.train is not None
    settings, loss, missing = run.train, LOSSES[run.loss], _missing_points(bench, store, reached)

    def observe(epoch: int) -> None:
        if epoch in missing:
            splits = {name: bench.examples(name) for name in SPLITS}
            arguments = (model, splits, loss, _covariance(bench), settings, run.seed)
            store.get(missing[epoch], lambda: measure_point(*arguments))

    def save(snapshot: Artifact) -> None:
        save_artifact(store.checkpoint_path(stage), snapshot)
        if len(snapshot.info["history"]) == settings.epochs:
            momentum = {k: v for k, v in snapshot.arrays.items() if k.startswith("momentum/")}
            save_artifact(store.momentum_path(stage), Artifact(momentum))

    start = _latest_state(bench, store, min(missing, default=settings.epochs))
    # Training again for the points alone must leave the finished run's files as they are.
    saves = None if store.load(stage) else save
    return model, train(
        model, bench.examples("train"), loss, settings, run.seed, start, saves, observe
    )


def _missing_points(bench: Workbench, store: Store, reached: float) -> dict[int, Stage]:
    stages = tracking_stages(bench).items()
    return {epoch: stage for epoch, stage in stages if epoch <= reached and not store.load(stage)}


def trained(bench: Workbench, store: Store) -> Artifact:
    """The SGD solution's weights, losses and accuracies."""

    def compute() -> Artifact:
        model, history = _run_sgd(bench, store, math.inf)
        scores: dict[str, float] = {}
        for split in SPLITS:
            score = evaluate(model, bench.examples(split), LOSSES[bench.run.loss])
            scores |= {f"{split}_loss": score.loss, f"{split}_accuracy": score.accuracy}
        diverged = not all(map(math.isfinite, [*history, *scores.values()]))
        info = {"history": history, "diverged": diverged, "scores": {} if diverged else scores}
        return Artifact(to_arrays(model.state_dict()), info)

    return store.get(training_stage(bench), compute)


def curve_points(bench: Workbench, store: Store) -> Iterator[dict[str, float | None]]:
    """One row of curves.csv for each tracked epoch and λ, up to where training diverged."""
    reached = sum(map(math.isfinite, trained(bench, store).info["history"]))
    if _missing_points(bench, store, reached):
        _run_sgd(bench, store, reached)
    lams = bench.run.lambdas(bench.m)
    for epoch, stage in tracking_stages(bench).items():
        if epoch > reached or not (point := load_artifact(store.path(stage))).arrays:
            return
        summary = summarise([point], lams, bench.m)
        statistics = summary.statistics()
        measured = {name: statistics[name] for name in ("mean_loss", "mean_grad_sq", "mean_s")}
        for lam, (terms,) in summary.terms.items():
            log_u = terms.log_on_average
            yield {
                "epoch": epoch,
                **point.info["scores"],
                **measured,
                "lam": lam,
                "log_mgf": terms.log_mgf,
                "gradient": terms.gradient,
                "label": terms.label,
                "log10_jensen": terms.log_jensen / logspace.LOG_10,
                "log10_on_average": None if log_u is None else log_u / logspace.LOG_10,
            }
