"""A job: the runs of one data set, model and seed. One run's failure does not stop the others."""

import contextlib
import traceback
from collections import defaultdict
from dataclasses import replace
from functools import partial

from gradbound.errors import GradboundError, StoreError
from gradbound.fast.allocator import keep_freed_memory, return_freed_memory
from gradbound.pipeline.execute import execute, identify
from gradbound.pipeline.inputs import CommandCache, RunInputs
from gradbound.pipeline.plan import Failure, Task
from gradbound.pipeline.prior_stage import probe_together
from gradbound.pipeline.provenance import witnessed
from gradbound.report.terminal import format_record
from gradbound.store.records import Records
from gradbound.store.stages import Store


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, GradboundError) else f"{type(error).__name__}: {error}"


def _share_draws(all_inputs: list[RunInputs], store: Store) -> None:
    groups = defaultdict(list)
    for inputs in all_inputs:
        if inputs.run.prior:
            groups[replace(inputs.run.prior, variance=None), inputs.run.loss].append(inputs)
    for group in groups.values():
        # If this fails, each run tries again on its own, and the one at fault reports why.
        with contextlib.suppress(Exception):
            if len(group) > 1:
                probe_together(group, store)


def run_job(tasks: list[Task], cache: CommandCache, device: str, show: bool) -> list[Failure]:
    keep_freed_memory()
    output_dir, failures = tasks[0].run.output_dir, []
    store, records = Store(output_dir, partial(witnessed, device)), Records(output_dir)
    # A job that was requeued finds some of its runs done.
    tasks = [task for task in tasks if task.repairs or not records.done.read(task.record_name)]
    all_inputs = [RunInputs(task.run, cache, device) for task in tasks]
    _share_draws(all_inputs, store)
    for task, inputs in zip(tasks, all_inputs, strict=True):
        try:
            if identify(inputs).record_name != task.record_name:
                raise GradboundError("The data or the model changed after the run was planned.")
            record = execute(inputs, store)
            records.done.write(task.record_name, record)
            records.failed.remove(task.record_name)
        except Exception as error:
            failures.append(Failure(task.run.describe(), cause_of(error)))
            with contextlib.suppress(StoreError):
                details = failures[-1].record()
                details["traceback"] = traceback.format_exc()
                records.failed.write(task.record_name, details)
            continue
        if show or record["status"] != "done":
            print(format_record(record, output_dir), flush=True)
    cache.on_device.clear()
    return_freed_memory()
    return failures
