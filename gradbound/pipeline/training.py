"""The stage that trains a model with SGD."""

import math
from dataclasses import asdict

from gradbound.files import Artifact, save_artifact
from gradbound.measure.losses import LOSSES
from gradbound.measure.runtime import to_arrays
from gradbound.measure.train import evaluate, train
from gradbound.pipeline.store import Stage, Store, load_if_whole
from gradbound.pipeline.workbench import Workbench


def training_stage(bench: Workbench) -> Stage:
    assert bench.run.train is not None
    inputs = bench.identity("train", "test") | {"train": asdict(bench.run.train)}
    return Stage("train", inputs)


def trained(bench: Workbench, store: Store) -> Artifact:
    """The SGD solution's weights, losses and accuracies."""
    stage, run = training_stage(bench), bench.run

    def compute() -> Artifact:
        assert run.train is not None
        model, loss, checkpoint = bench.model(), LOSSES[run.loss], store.checkpoint_path(stage)
        history = train(
            model,
            bench.examples("train"),
            loss,
            run.train,
            run.seed,
            resume_from=load_if_whole(checkpoint),
            save_checkpoint=lambda snapshot: save_artifact(checkpoint, snapshot),
        )
        scores: dict[str, float] = {}
        for split in ("train", "test"):
            score = evaluate(model, bench.examples(split), loss)
            scores |= {f"{split}_loss": score.loss, f"{split}_accuracy": score.accuracy}
        diverged = not all(map(math.isfinite, [*history, *scores.values()]))
        info = {"history": history, "diverged": diverged, "scores": {} if diverged else scores}
        return Artifact(to_arrays(model.state_dict()), info)

    return store.get(stage, compute)
