"""Which runs are stored and which are left, grouped into jobs that share their data and draws."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gradbound.errors import DataError, ModelError
from gradbound.pipeline.execute import Identity, heading, identify, stages_of
from gradbound.pipeline.inputs import CommandCache, RunInputs
from gradbound.pipeline.run import Run
from gradbound.pipeline.training import training_stage
from gradbound.report.terminal import aligned
from gradbound.store.files import digest
from gradbound.store.records import FailedRun, Record, Records
from gradbound.store.stages import Stage, Store


@dataclass(frozen=True)
class Task:
    run: Run
    record_name: str
    repairs: bool = False


@dataclass(frozen=True)
class Failure:
    description: str
    cause: str

    def record(self) -> FailedRun:
        """As it is stored."""
        return {"description": self.description, "cause": self.cause}


@dataclass
class Plan:
    stored: list[tuple[Run, Record]] = field(default_factory=list)
    to_do: list[Task] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    trainings: set[str] = field(default_factory=set)

    def jobs(self) -> list[list[Task]]:
        grouped = defaultdict(list)
        for task in self.to_do:
            run = task.run
            shared = [asdict(run.dataset), asdict(run.model), run.seed, run.device]
            grouped[digest([shared, str(run.output_dir), str(run.data_dir)])].append(task)
        return list(grouped.values())

    def __str__(self) -> str:
        def label(run: Run) -> tuple[str, str]:
            return run.labels.experiment or "-", run.labels.reading.name

        stored = Counter(label(run) for run, _ in self.stored)
        to_do = Counter(label(task.run) for task in self.to_do)
        rows = [[*key, str(to_do[key]), str(stored[key])] for key in sorted(stored | to_do)]
        table = aligned([["experiment", "reading", "to do", "stored"], *rows])
        summary = (
            f"Plan: {len(self.to_do)} runs to do in {len(self.jobs())} jobs, "
            f"with {len(self.trainings)} models to train; {len(self.stored)} runs already stored."
        )
        return "\n".join([summary, *(table if len(rows) > 1 else [])])


def _identified(
    runs: list[Run], cache: CommandCache, plan: Plan, remember: bool
) -> list[tuple[RunInputs, Identity]]:
    """Each distinct run once. One whose data or model cannot be loaded fails here, on its own."""
    distinct: dict[tuple[Path, str], tuple[RunInputs, Identity]] = {}
    for run in runs:
        inputs, failed = RunInputs(run, cache), Records(run.output_dir).failed
        unloadable = "unloadable-" + digest([run.describe(), run.config()])[:16]
        try:
            identity = identify(inputs)
        except (DataError, ModelError) as error:
            plan.failures.append(Failure(run.describe(), str(error)))
            if remember:
                failed.write(unloadable, plan.failures[-1].record())
            continue
        failed.remove(unloadable)
        # Two cases can give one run; the one that departs less from the protocol describes it.
        key = (run.output_dir, identity.record_name)
        if key not in distinct or len(run.labels.reduced) < len(
            distinct[key][0].run.labels.reduced
        ):
            distinct[key] = inputs, identity
    return list(distinct.values())


def make_plan(runs: list[Run], cache: CommandCache, remember: bool = True) -> Plan:
    """With `remember`, the runs to do are noted, so that the status can show them as missing."""
    plan = Plan()

    # A deleted stage is no loss to a finished run, but a damaged one should not lie in wait.
    damaged: dict[Path, bool] = {}

    def is_damaged(store: Store, stage: Stage) -> bool:
        if (path := store.path(stage)) not in damaged:
            damaged[path] = path.exists() and store.load(stage) is None
        return damaged[path]

    for inputs, identity in _identified(runs, cache, plan, remember):
        run, name = inputs.run, identity.record_name
        records, store = Records(run.output_dir), Store(run.output_dir)
        record = records.done.read(name)
        if record and not any(is_damaged(store, stage) for stage in stages_of(inputs)):
            plan.stored.append((run, record))
            continue
        plan.to_do.append(Task(run, name, repairs=record is not None))
        if remember and not records.planned.read(name):
            records.planned.write(name, heading(inputs, identity))
        if run.train and not store.path(training_stage(inputs)).exists():
            plan.trainings.add(training_stage(inputs).key)
    return plan
