"""What computed a result."""

import contextlib
import functools
import platform
import subprocess
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any


def _commit() -> str | None:
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def provenance(device: str) -> dict[str, Any]:
    import torch

    if device.startswith("cuda"):
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}"
    packages = ("gradbound", "torch", "torchvision", "numpy", "scipy")
    return {
        "device": device,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "commit": _commit(),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
    }


@contextlib.contextmanager
def witnessed(device: str) -> Iterator[dict[str, Any]]:
    """The facts that are stored with the stages computed inside this block."""
    yield dict(provenance(device))
