"""Roughly how long a job takes. With the longest first, no worker is left alone at the end."""

from collections.abc import Mapping

import torch
from torch.utils.flop_counter import FlopCounterMode

from gradbound.pipeline.inputs import CommandCache, RunInputs
from gradbound.pipeline.plan import Job

# A pass with gradients costs about three forward passes.
WITH_GRADIENTS = 3


def _operations(inputs: RunInputs) -> int:
    """Of a forward pass on two examples."""
    try:
        model, x = inputs.new_model().eval(), torch.zeros(2, *inputs.split("test").x.shape[1:])
        with FlopCounterMode(display=False) as counter:
            model(x)
    except Exception:  # The user's code can raise anything, and its run will report that.
        return 1
    return max(1, counter.get_total_flops())


def _count(settings: Mapping[str, object], key: str) -> int:
    value = settings.get(key)
    return value if isinstance(value, int) else 0


def _passes(job: Job, cache: CommandCache) -> int:
    """Forward passes of one example. Runs that share a training count it once."""
    trainings, others = {}, 0
    for task in job:
        run, m = task.run, RunInputs(task.run, cache).m
        posterior = run.config()["posterior"] or {}
        others += WITH_GRADIENTS * m * _count(posterior, "epochs") + _count(posterior, "draws")
        if run.train:
            trainings[repr(run.train), run.loss] = WITH_GRADIENTS * m * run.train.epochs
        if run.prior:
            probed = run.prior.draws * min(run.prior.examples or m, m)
            others += probed * (WITH_GRADIENTS if run.prior.gradients else 1)
    return sum(trainings.values()) + others


def longest_first(jobs: list[Job], cache: CommandCache) -> list[Job]:
    """By the count of floating-point operations."""

    def cost(job: Job) -> int:
        inputs = RunInputs(job[0].run, cache)
        return inputs.model_fact("operations", lambda: _operations(inputs)) * _passes(job, cache)

    return sorted(jobs, key=cost, reverse=True)
