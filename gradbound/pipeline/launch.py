"""Handing jobs to Hydra's launchers, or running them one after another in this process."""

import contextlib
import itertools
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from gradbound.config.composer import search_path, setting_errors
from gradbound.fast.allocator import return_freed_memory
from gradbound.pipeline.inputs import CommandCache
from gradbound.pipeline.job import cause_of, run_job
from gradbound.pipeline.plan import Failure, Task
from gradbound.pipeline.resolve import checked_device
from gradbound.store.records import Records

# Hydra's own defaults stop a job after an hour and never resume it.
SUBMITIT_DEFAULTS = {"timeout_min": 1440}
SLURM_DEFAULTS = {"max_num_timeout": 20}


@contextlib.contextmanager
def claimed_device(device: str, sweep_id: str) -> Iterator[str]:
    """Plain "cuda" becomes the GPU of the first free slot, so that jobs spread over the GPUs."""
    device = checked_device(device)
    if device != "cuda":
        yield device
        return
    for slot in itertools.count():
        lock = FileLock(Path(tempfile.gettempdir()) / f"gradbound-{sweep_id}-{slot}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        try:
            yield f"cuda:{slot % torch.cuda.device_count()}"
        finally:
            lock.release()
        return


def _describe(tasks: list[Task]) -> str:
    run = tasks[0].run
    return f"{len(tasks)} runs of {run.model.name} on {run.dataset.name}, seed {run.seed}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Worker:
    """The task function that a launcher pickles and calls with `job` in the config."""

    jobs: list[list[Task]]
    folder: Path
    import_path: list[str]
    threads: int | None
    sweep_id: str

    def __call__(self, config: DictConfig) -> list[Failure]:
        tasks = self.jobs[config.job]
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        if self.threads:
            torch.set_num_threads(self.threads)
        # The user's own code may hold relative paths, whatever hydra.job.chdir says.
        with (
            contextlib.chdir(self.folder),
            claimed_device(tasks[0].run.device, self.sweep_id) as device,
        ):
            print(f"[job {config.job + 1}/{len(self.jobs)}] {_describe(tasks)}", flush=True)
            return run_job(tasks, CommandCache(), device, show=False)


class Launcher:
    def __init__(self, overrides: list[str], config_dir: Path | None) -> None:
        self._loader = GlobalHydra.instance().config_loader()
        self._overrides = [*overrides, *([search_path(config_dir)] if config_dir else [])]
        self._settings = self._compose([]).hydra.launcher if overrides else None
        self.kind = (
            self._settings._target_.rpartition(".")[2] if self._settings else "BasicLauncher"
        )

    @property
    def is_in_process(self) -> bool:
        return self.kind == "BasicLauncher"

    @property
    def is_remote(self) -> bool:
        return self.kind == "SlurmLauncher"

    def _compose(self, defaults: list[str]) -> DictConfig:
        with setting_errors():
            overrides = [*defaults, *self._overrides]
            return self._loader.load_configuration("config", overrides, RunMode.MULTIRUN)

    def _threads(self, jobs: int) -> int | None:
        """The cores shared among the jobs that run at once on this machine."""
        if self.kind not in ("JoblibLauncher", "LocalLauncher"):
            return None
        workers = self._settings.get("n_jobs", jobs) if self._settings else jobs
        workers = usable_cores() + 1 + workers if workers < 0 else workers
        return max(1, usable_cores() // max(1, min(workers, jobs)))

    def run(self, jobs: list[list[Task]], cache: CommandCache, show: bool) -> list[Failure]:
        if not jobs:
            return []
        if self.is_in_process:
            return self._here(jobs, cache, show)
        # The workers read the data for themselves.
        cache.clear()
        return_freed_memory()
        return self._away(jobs)

    def _here(self, jobs: list[list[Task]], cache: CommandCache, show: bool) -> list[Failure]:
        failures, start = [], time.monotonic()
        for number, tasks in enumerate(jobs, 1):
            if len(jobs) > 1:
                minutes, left = (time.monotonic() - start) / 60, len(jobs) - number + 1
                guess = f", about {minutes / (number - 1) * left:.0f} left" if number > 3 else ""
                position = f"job {number}/{len(jobs)}, {minutes:.0f} min{guess}"
                print(f"[{position}] {_describe(tasks)}", flush=True)
            failures += run_job(tasks, cache, tasks[0].run.device, show)
        return failures

    def _away(self, jobs: list[list[Task]]) -> list[Failure]:
        sweep_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        defaults = SUBMITIT_DEFAULTS if self.kind in ("LocalLauncher", "SlurmLauncher") else {}
        defaults = defaults | (SLURM_DEFAULTS if self.is_remote else {})
        logs = str(jobs[0][0].run.output_dir / "logs" / sweep_id).replace("'", "\\'")
        config = self._compose(
            [
                f"hydra.sweep.dir='{logs}'",
                "hydra/job_logging=stdout",
                "hydra.hydra_logging.root.level=WARNING",
                *(f"hydra.launcher.{key}={value}" for key, value in defaults.items()),
            ]
        )
        worker = Worker(jobs, Path.cwd(), list(sys.path), self._threads(len(jobs)), sweep_id)
        context = HydraContext(config_loader=self._loader, callbacks=Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, worker, config)
        print(
            f"Launching {len(jobs)} jobs with {self.kind}; logs in {config.hydra.sweep.dir}",
            flush=True,
        )
        try:
            returned = launcher.launch([[f"+job={number}"] for number in range(len(jobs))], 0)
        except Exception as error:  # A worker was killed, or the cluster refused the jobs.
            return _unfinished([task for tasks in jobs for task in tasks], error)
        failures: list[Failure] = []
        for tasks, result in zip(jobs, returned, strict=True):
            completed = result.status == JobStatus.COMPLETED
            failures += (
                result.return_value if completed else _unfinished(tasks, result._return_value)
            )
        return failures


def _unfinished(tasks: list[Task], error: Exception) -> list[Failure]:
    failures = []
    for task in tasks:
        records = Records(task.run.output_dir)
        if not records.done.read(task.record_name):
            known = records.failed.read(task.record_name)
            failures.append(
                Failure(task.run.describe(), known["cause"] if known else cause_of(error))
            )
    return failures
