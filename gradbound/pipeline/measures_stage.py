"""The stages that compute generalisation measures of a run's trained net."""

from functools import cache, partial

from torch import nn

from gradbound.measure.catalogue import MEASURES, our_measures
from gradbound.measure.computing import measured_for_table, some_held_out
from gradbound.measure.trained_net import TrainedNet
from gradbound.pipeline.built_in_trials import measures_trial
from gradbound.pipeline.inputs import RunInputs
from gradbound.pipeline.training import solution, training_stage
from gradbound.pipeline.user_trials import measure_trial
from gradbound.runtime import isolated
from gradbound.safeguards.task import Needs
from gradbound.safeguards.validation import checked_task
from gradbound.store.files import Artifact
from gradbound.store.records import Measured, joined_measures
from gradbound.store.stages import Stage, Store
from gradbound.targets import locate


def measure_stages(inputs: RunInputs) -> list[Stage]:
    """Our measures share a stage, as they share their work. Each of the user's has its own."""
    wanted = inputs.run.measures
    if not wanted:
        return []
    ours = our_measures(wanted)
    parts: list[dict[str, object]] = []
    if ours:
        trial = inputs.trial_id(["measures", ours], partial(measures_trial, tuple(ours)))
        parts.append({"ours": ours, "own": {}, "measures_code": trial})
    for name in sorted(set(wanted) - {"all", *MEASURES}):
        trial = inputs.trial_id(["measure", name], partial(measure_trial, locate(name, "measures")))
        parts.append({"ours": [], "own": {name: trial}})
    net = inputs.identity("train", "test", stage="train") | {"solution": training_stage(inputs).key}
    if path := inputs.run.checkpoint.get("initial"):
        net["initial"] = inputs.weights_hash(path)
    return [Stage("measures", net | part) for part in parts]


def _initial(inputs: RunInputs) -> nn.Module | None:
    """A checkpoint that is only scored does not say where its training began, but its table may."""
    if inputs.run.train and inputs.run.train.epochs:
        return inputs.model().eval()
    path = inputs.run.checkpoint.get("initial")
    return inputs.model(path).eval() if path else None


def measured_net(inputs: RunInputs, store: Store) -> Measured:
    """Return the run's measures, and compute those that are not stored."""

    @cache
    def net() -> TrainedNet:
        train, test = inputs.examples("train"), some_held_out(inputs.examples("test"))
        model, needs = solution(inputs, store), Needs.GRADIENTS | Needs.OWN_WEIGHTS
        task = checked_task(
            model, (train.x, train.y), needs, held_out=(test.x, test.y), loss=inputs.loss
        )
        return TrainedNet.of(task, _initial(inputs), inputs.run.seed)

    def compute(stage: Stage) -> Artifact:
        own = {name: locate(name, "measures") for name in stage.inputs["own"]}
        with isolated():
            found = measured_for_table(net(), inputs.examples("test"), stage.inputs["ours"], own)
        return Artifact(info=dict(found))

    count = len(inputs.split("test"))
    measured = Measured(values={}, reads={}, not_applicable={}, test_examples=count)
    for stage in measure_stages(inputs):
        measured = joined_measures(measured, store.get(stage, partial(compute, stage)).info)
    return measured
