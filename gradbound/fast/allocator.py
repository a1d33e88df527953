"""glibc hands every large tensor back to the kernel, and the next step faults it in again."""

import ctypes
import platform

from gradbound.fast.switch import enabled

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """This affects the whole process, so only the commands call it, never the library."""
    if enabled() and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**27)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def return_freed_memory() -> None:
    """Call this before work whose tensors have other sizes, and could not use the kept memory."""
    if enabled() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
