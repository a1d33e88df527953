"""Compiling and calling the C kernels in this folder."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


def compile_kernel(name: str, **constants: object) -> ctypes.CDLL | None:
    """For this processor; None without a compiler. Nothing stays on disk, as nodes may differ."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / f"{name}.so")
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math"),
            *("-fopenmp", "-shared", "-fPIC"),
            *(f"-D{key}={value}" for key, value in constants.items()),
            *(str(Path(__file__).with_name(f"{name}.c")), "-o", library, "-lm"),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError) as error:
            log.debug("The %s kernel is not available: %s", name, getattr(error, "stderr", error))
            return None


def _as_c(argument: int | float | Tensor | None) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_double(argument) if isinstance(argument, float) else argument


def call(function: Any, *arguments: int | float | Tensor | None) -> None:
    """Tensors must be dense. None is a null pointer."""
    function(*map(_as_c, arguments))


def on_cpu_in_float32(*tensors: Tensor | None) -> bool:
    return all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in tensors)


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def whole_vectors(values: Tensor, lanes: int) -> Tensor:
    """Contiguous, with zeros added to the last axis up to a multiple of `lanes`."""
    missing = -values.shape[-1] % lanes
    return (functional.pad(values, (0, missing)) if missing else values).contiguous()
