"""Where a command's jobs run: in this process, in several, or through a launcher plugin."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from gradbound.checks import Rule
from gradbound.config.keys import Settings
from gradbound.errors import SettingError
from gradbound.fast import return_freed_memory
from gradbound.pipeline.cluster import run_by_plugin
from gradbound.pipeline.cost import longest_first
from gradbound.pipeline.inputs import CommandCache
from gradbound.pipeline.job import run_job
from gradbound.pipeline.plan import Failure, Finished, Job, Started
from gradbound.pipeline.workers import run_in_workers, threads_each, usable_cores
from gradbound.store.records import Records

Event = Started | Finished | Failure
# One of the paper's nets leaves most of a GPU idle.
MOST_JOBS_PER_GPU, GPU_BYTES_PER_JOB = 4, 10 * 10**9
N_JOBS = Rule("a whole number other than 0", lambda value: type(value) is int and value != 0)


def _gpu_workers(jobs: list[Job]) -> int:
    """As many jobs as the smallest GPU has memory for, on each GPU, and a core for each."""
    devices = {job[0].run.device for job in jobs}
    if len(devices) != 1 or "cpu" in devices:
        return 1
    index = devices.pop().partition(":")[2]
    gpus = [int(index)] if index else range(torch.cuda.device_count())
    memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    each = max(1, min(MOST_JOBS_PER_GPU, memory // GPU_BYTES_PER_JOB))
    return min(each * len(gpus), usable_cores())


def _here(jobs: list[Job], cache: CommandCache, again: bool = False) -> Iterator[Event]:
    for job in jobs:
        yield Started(job, again)
        yield from run_job(job, cache, job[0].run.device)


def _sharing_gpus(jobs: list[Job], workers: int, cache: CommandCache) -> Iterator[Event]:
    """A run that finds no memory beside the others gets the GPU to itself at the end."""
    crowded_out = []
    with contextlib.closing(run_in_workers(jobs, workers)) as events:
        for event in events:
            if isinstance(event, Failure) and "out of memory" in event.cause:
                crowded_out.append([event.task])
            else:
                yield event
    yield from _here(crowded_out, cache, again=True)


@dataclass(frozen=True)
class Launcher:
    """`kind` is the class that `hydra.launcher._target_` names, or None if the user chose none."""

    kind: str | None
    settings: Settings

    def __post_init__(self) -> None:
        if self.kind == "JoblibLauncher":
            N_JOBS.check("hydra.launcher.n_jobs", self.settings["n_jobs"])
            if self.settings["timeout"] is not None:
                raise SettingError("hydra.launcher.timeout is not allowed: it would be ignored.")

    @property
    def is_plugin(self) -> bool:
        """Whether Hydra's plugin starts the jobs, as it does for submitit."""
        return self.kind not in (None, "BasicLauncher", "JoblibLauncher")

    def workers(self, jobs: list[Job]) -> int:
        """How many of these jobs run at once. A plugin gets them all."""
        if self.kind == "JoblibLauncher":
            asked = self.settings["n_jobs"]
            most = asked if asked > 0 else usable_cores() + 1 + asked
        else:
            most = len(jobs) if self.is_plugin else 1 if self.kind else _gpu_workers(jobs)
        return max(1, min(most, len(jobs)))

    def run(self, jobs: list[Job], cache: CommandCache, logs: Path) -> Generator[Event, None, None]:
        """What happens to the jobs, as it happens. Closing it stops the workers."""
        workers = self.workers(jobs)
        if not jobs or (workers == 1 and not self.is_plugin):
            yield from _here(jobs, cache)
            return
        jobs = longest_first(jobs, cache)
        # The workers read the data for themselves.
        cache.clear()
        return_freed_memory()
        for task in (task for job in jobs for task in job):
            # If its process is lost, an earlier command's cause must not be taken for this one's.
            Records(task.run.output_dir).failed.remove(task.record_name)
        if self.is_plugin:
            threads = threads_each(workers) if self.kind == "LocalLauncher" else None
            yield from run_by_plugin(jobs, self.settings, logs, threads)
        elif self.kind:
            yield from run_in_workers(jobs, workers)
        else:
            yield from _sharing_gpus(jobs, workers, cache)
