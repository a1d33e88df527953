"""Time and peak memory of a whole reproduction, from an empty store and an empty kernel cache."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil

from gradbound.errors import GradboundError

COMMAND = "import sys; from gradbound.cli.run import reproduce; sys.exit(reproduce())"
TWO_WORKERS = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
SAMPLE_SECONDS = 1.0


def _bytes_in_use(command: psutil.Process) -> int:
    """PSS counts a shared page once over all processes. Only Linux reports it."""
    total = 0
    for process in (command, *command.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def reproduction(profile: str) -> dict[str, object]:
    """Run what `make reproduce PROFILE=cpu` runs, at this profile."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"profile={profile}", "device=cpu", f"output_dir={folder}/out", *TWO_WORKERS
        environment = os.environ | {"GRADBOUND_KERNEL_CACHE": f"{folder}/kernels"}
        start, peak = time.perf_counter(), 0
        with psutil.Popen(
            [sys.executable, "-c", COMMAND, *settings], env=environment, stdout=subprocess.DEVNULL
        ) as command:
            while command.poll() is None:
                peak = max(peak, _bytes_in_use(command))
                time.sleep(SAMPLE_SECONDS)
        minutes = (time.perf_counter() - start) / 60
    if command.returncode:
        raise GradboundError(f"The benchmark's reproduction at the {profile} profile failed.")
    work = f"make reproduce PROFILE={profile}"
    return {"work": work, "minutes": f"{minutes:.1f}", "peak GB": f"{peak / 1e9:.2f}"}
