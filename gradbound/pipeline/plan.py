"""Which runs are stored and which are left, grouped into jobs that share their data and draws."""

import functools
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gradbound.errors import DataError, ModelError
from gradbound.pipeline.execute import Identity, heading, identify, stages_of
from gradbound.pipeline.run import Run
from gradbound.pipeline.training import training_stage
from gradbound.pipeline.workbench import Cache, Workbench
from gradbound.report.terminal import aligned
from gradbound.store.files import digest
from gradbound.store.records import Record, Records
from gradbound.store.stages import Store, load_if_whole


@dataclass(frozen=True)
class Task:
    run: Run
    record_name: str
    repairs: bool = False


@dataclass(frozen=True)
class Failure:
    description: str
    cause: str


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
    runs: list[Run], cache: Cache, plan: Plan, remember: bool
) -> list[tuple[Workbench, Identity]]:
    """Each distinct run once. One whose data or model cannot be loaded fails here, on its own."""
    distinct: dict[tuple[Path, str], tuple[Workbench, Identity]] = {}
    for run in runs:
        bench, failed = Workbench(run, cache), Records(run.output_dir).failed
        unloadable = "unloadable-" + digest([run.describe(), run.config()])[:16]
        try:
            identity = identify(bench)
        except (DataError, ModelError) as error:
            plan.failures.append(Failure(run.describe(), str(error)))
            if remember:
                failed.write(unloadable, asdict(plan.failures[-1]))
            continue
        failed.remove(unloadable)
        # Two cases can give one run; the one that departs less from the protocol describes it.
        key = (run.output_dir, identity.record_name)
        if key not in distinct or len(run.labels.reduced) < len(
            distinct[key][0].run.labels.reduced
        ):
            distinct[key] = bench, identity
    return list(distinct.values())


def make_plan(runs: list[Run], cache: Cache, remember: bool = True) -> Plan:
    """With `remember`, the runs to do are noted, so that the status can show them as missing."""
    plan = Plan()

    # A deleted stage is no loss to a finished run, but a damaged one should not lie in wait.
    @functools.cache
    def is_damaged(path: Path) -> bool:
        return path.exists() and load_if_whole(path) is None

    for bench, identity in _identified(runs, cache, plan, remember):
        run, name = bench.run, identity.record_name
        records, store = Records(run.output_dir), Store(run.output_dir)
        record = records.done.read(name)
        if record and not any(is_damaged(store.path(stage)) for stage in stages_of(bench)):
            plan.stored.append((run, record))
            continue
        plan.to_do.append(Task(run, name, repairs=record is not None))
        if remember and not records.planned.read(name):
            records.planned.write(name, heading(bench, identity))
        if run.train and not store.path(training_stage(bench)).exists():
            plan.trainings.add(training_stage(bench).key)
    return plan
