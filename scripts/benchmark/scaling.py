"""Time and peak memory of a prior sweep at ten times the draws, and ten times the examples."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gradbound.data.sources import open_source
from gradbound.errors import GradboundError
from gradbound.pipeline.resolve import default_data_dir

DRAWS, EXAMPLES = 32, 10_000
# getrusage would report this process's peak, which a child inherits.
RUN = """
import pathlib, sys
from gradbound.cli.run import main
status, own = main(), pathlib.Path("/proc/self/status")
print(own.read_text().split("VmHWM:")[1].split()[0] if own.exists() else "nan")
sys.exit(status)
"""


def _measure(data: Path, draws: int, examples: int, device: str) -> tuple[float, float]:
    """Seconds and, on Linux, peak resident bytes of the command, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        settings = ["profile=paper", "dataset=npz", f"dataset.path={data}", "train=none"]
        settings += [f"prior.draws={draws}", f"prior.examples={examples}", f"device={device}"]
        command = [sys.executable, "-c", RUN, *settings, f"output_dir={folder}"]
        start = time.perf_counter()
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise GradboundError(f"The benchmark's run of {draws} draws failed.")
    return time.perf_counter() - start, 1024 * float(done.stdout.split()[-1])


def scaling(device: str) -> list[dict[str, object]]:
    """The three-layer MLP on ten copies of MNIST's test split. One draw shows the start-up."""
    test = open_source("mnist", {}, default_data_dir()).split("test")
    many = test.take(np.arange(10 * EXAMPLES) % len(test))
    sizes = [(1, EXAMPLES), (DRAWS, EXAMPLES), (10 * DRAWS, EXAMPLES), (DRAWS, 10 * EXAMPLES)]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.npz"
        np.savez(data, x_train=test.x, y_train=test.y, x_test=many.x, y_test=many.y)
        measured = [_measure(data, *size, device) for size in sizes]
    return [
        {"draws": draws, "examples": examples, "seconds": round(seconds), "GB": f"{peak / 1e9:.2f}"}
        for (draws, examples), (seconds, peak) in zip(sizes, measured, strict=True)
    ]
