import contextlib

import pytest
import torch

from gradbound.config.composer import Composer
from gradbound.pipeline import launch


def test_jobs_spread_over_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with contextlib.ExitStack() as running:
        claimed = [
            running.enter_context(launch.claimed_device("auto", tmp_path.name)) for _ in range(3)
        ]
    assert claimed == ["cuda:0", "cuda:1", "cuda:0"]
    with launch.claimed_device("cuda", tmp_path.name) as device:
        assert device == "cuda:0"


@pytest.mark.parametrize(
    ("workers", "jobs", "threads"), [(-1, 99, 1), (4, 99, 4), (8, 2, 8), (32, 99, 1)]
)
def test_parallel_jobs_share_the_cores(workers, jobs, threads, monkeypatch):
    monkeypatch.setattr(launch, "usable_cores", lambda: 16)
    with Composer.open(None):
        launcher = launch.Launcher(
            ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={workers}"], None
        )
    assert launcher._threads(jobs) == threads
