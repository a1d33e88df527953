"""What a sweep prints: its plan, a line for each job, and its failures."""

import sys
import time
from collections import Counter, defaultdict

from gradbound.cli.terminal import aligned
from gradbound.config.differences import differences
from gradbound.pipeline.plan import Failure, Job, Plan, Started, Task
from gradbound.store.records import flat_settings

MOST_FAILURES_LISTED = 10


def format_plan(plan: Plan) -> str:
    """The counts, and a table of them if there are several experiments or readings."""

    def label(task: Task) -> tuple[str, str]:
        return task.run.labels.experiment or "-", task.run.labels.reading.name

    stored = Counter(label(finished.task) for finished in plan.stored)
    to_do = Counter(map(label, plan.to_do))
    rows = [[*key, str(to_do[key]), str(stored[key])] for key in sorted(stored | to_do)]
    table = aligned([["experiment", "reading", "to do", "stored"], *rows])
    summary = (
        f"Plan: {len(plan.to_do)} runs to do in {len(plan.jobs())} jobs, "
        f"with {len(plan.trainings)} models to train; {len(plan.stored)} runs already stored."
    )
    return "\n".join([summary, *(table if len(rows) > 1 else [])])


def list_failures(failures: list[Failure], title: str) -> None:
    """Prints the runs under their causes."""
    by_cause = defaultdict(list)
    for failure in failures:
        by_cause[failure.cause].append(failure.task.description)
    print(f"\n{len(failures)} runs {title}:", file=sys.stderr)
    for cause, runs in by_cause.items():
        left_out = len(runs) - MOST_FAILURES_LISTED
        more = [f"… and {left_out} more; gradbound-status lists all"] if left_out > 0 else []
        for line in [*runs[:MOST_FAILURES_LISTED], *more]:
            print(f"  {line}", file=sys.stderr)
        print(f"    error: {cause}", file=sys.stderr)


class JobLines:
    """Prints a line as each job starts, with the settings that tell it from the others."""

    def __init__(self, jobs: list[Job], one_at_a_time: bool) -> None:
        self._count, self._number, self._start = len(jobs), 0, time.monotonic()
        self._one_at_a_time = one_at_a_time
        runs = [job[0].run for job in jobs]
        # The runs of a job share these, and differ in the rest.
        shared = [
            {
                k: v
                for k, v in flat_settings(r.config()).items()
                if k.startswith(("model.", "dataset."))
            }
            for r in runs
        ]
        names = [f"{run.model.name} on {run.dataset.name}" for run in runs]
        self._titles = {
            id(job): f"{len(job)} runs of {name}, seed {job[0].run.seed}{more and ','}{more}"
            for job, name, more in zip(jobs, names, differences(shared, names), strict=True)
        }

    def show(self, started: Started) -> None:
        """Nothing is printed for a command's only job."""
        if started.again:
            print(f"[out of memory, so now alone] {started.job[0].description}", flush=True)
            return
        done, minutes = self._number, (time.monotonic() - self._start) / 60
        self._number += 1
        if self._count > 1:
            position = f"job {self._number}/{self._count}, {minutes:.0f} min"
            if self._one_at_a_time and done > 2:
                position += f", about {minutes / done * (self._count - done):.0f} left"
            print(f"[{position}] {self._titles[id(started.job)]}", flush=True)
