"""Compiling the C kernels in this folder, once for each source, compiler and processor."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from gradbound.errors import StoreError
from gradbound.store.files import digest, write_atomically

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp", "-fPIC")


def cache_folder() -> Path:
    """Return $GRADBOUND_KERNEL_CACHE, or else a folder in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return Path(os.environ.get("GRADBOUND_KERNEL_CACHE") or cache / "gradbound-kernels")


def _run(*command: str) -> bytes:
    return subprocess.run(command, input=b"", check=True, capture_output=True).stdout


@functools.cache
def _target(*compiler: str) -> str:
    """The predefined macros name the compiler's version and this processor's instruction sets."""
    macros = _run(*compiler, "-dM", "-E", "-x", "c", "-").decode(errors="replace")
    return digest([sorted(macros.splitlines()), platform.libc_ver()])


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _cached(key: str) -> ctypes.CDLL | None:
    """A file's name ends in its checksum, as a damaged library could crash or miscalculate."""
    with contextlib.suppress(OSError):
        for path in cache_folder().glob(f"{key}-*.so"):
            if path.stem == f"{key}-{_checksum(path.read_bytes())}":
                return ctypes.CDLL(str(path.absolute()))
    return None


def _compile(command: list[str], key: str) -> ctypes.CDLL:
    """Jobs that compile the same kernel at once each replace the cached file whole."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / f"{key}.so"
        _run(*command, "-shared", "-o", str(library), "-lm")
        content = library.read_bytes()
        with contextlib.suppress(StoreError):
            write_atomically(cache_folder() / f"{key}-{_checksum(content)}.so", content)
        return _cached(key) or ctypes.CDLL(str(library))


def compile_kernel(name: str, **constants: object) -> ctypes.CDLL | None:
    """Compile `name`.c with these macros for this processor. Return None without a compiler."""
    source = SOURCES / f"{name}.c"
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    command = [*compiler, *(f"-D{key}={value}" for key, value in constants.items())]
    try:
        code = b"".join(path.read_bytes() for path in (source, *sorted(SOURCES.glob("*.h"))))
        key = f"{name}-{digest([_checksum(code), command, _target(*compiler)])[:24]}"
        return _cached(key) or _compile([*command, str(source)], key)
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("The %s kernel is not available: %s", name, getattr(error, "stderr", error))
        return None
