"""A job: the runs of one data set, model and seed. One run's failure does not stop the others."""

import contextlib
import traceback
from collections import defaultdict
from dataclasses import asdict

from gradbound.errors import GradboundError, StoreError
from gradbound.fast.allocator import keep_freed_memory, return_freed_memory
from gradbound.pipeline.execute import execute, identify
from gradbound.pipeline.plan import Failure, Task
from gradbound.pipeline.prior_stage import probe_together
from gradbound.pipeline.workbench import Cache, Workbench
from gradbound.report.terminal import format_record
from gradbound.store.records import Records
from gradbound.store.stages import Store


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, GradboundError) else f"{type(error).__name__}: {error}"


def _share_draws(benches: list[Workbench], store: Store) -> None:
    groups = defaultdict(list)
    for bench in benches:
        if bench.run.prior:
            groups[bench.run.prior, bench.run.loss].append(bench)
    for group in groups.values():
        # If this fails, each run tries again on its own, and the one at fault reports why.
        with contextlib.suppress(Exception):
            if len(group) > 1:
                probe_together(group, store)


def run_job(tasks: list[Task], cache: Cache, device: str, show: bool) -> list[Failure]:
    keep_freed_memory()
    output_dir, failures = tasks[0].run.output_dir, []
    store, records = Store(output_dir, device), Records(output_dir)
    # A job that was requeued finds some of its runs done.
    tasks = [task for task in tasks if task.repairs or not records.done.read(task.record_name)]
    benches = [Workbench(task.run, cache, device) for task in tasks]
    _share_draws(benches, store)
    for task, bench in zip(tasks, benches, strict=True):
        try:
            if identify(bench).record_name != task.record_name:
                raise GradboundError("The data or the model changed after the run was planned.")
            record = execute(bench, store)
            records.done.write(task.record_name, record)
            records.failed.remove(task.record_name)
        except Exception as error:
            failures.append(Failure(task.run.describe(), cause_of(error)))
            with contextlib.suppress(StoreError):
                details = asdict(failures[-1]) | {"traceback": traceback.format_exc()}
                records.failed.write(task.record_name, details)
            continue
        if show or record["status"] != "done":
            print(format_record(record, output_dir), flush=True)
    cache.on_device.clear()
    return_freed_memory()
    return failures
