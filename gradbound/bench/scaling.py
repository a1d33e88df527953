"""Time and peak memory of a prior sweep at ten times the draws, and ten times the examples."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gradbound.data.sources import open_source
from gradbound.errors import GradboundError
from gradbound.pipeline.run import default_data_dir

DRAWS, EXAMPLES = 256, 10_000
RUN = "import sys; from gradbound.cli.run import main; sys.exit(main())"


def _measure(data: Path, draws: int, examples: int, device: str) -> tuple[float, float]:
    """Seconds and peak resident bytes of the command, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        settings = ["profile=paper", "dataset=npz", f"dataset.path={data}", "train=none"]
        settings += [f"prior.draws={draws}", f"prior.examples={examples}", f"device={device}"]
        command = [sys.executable, "-c", RUN, *settings, f"output_dir={folder}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise GradboundError(f"The benchmark's run of {draws} draws failed.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
