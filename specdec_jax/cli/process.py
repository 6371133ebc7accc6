"""Settings for a whole process, which a command may choose and a library may not."""

import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings


def collect_garbage_seldom() -> None:
    """Importing and tracing make many lasting objects, which Python would scan again and again."""
    gc.set_threshold(50_000)


def return_freed_memory() -> None:
    """glibc would keep freed caches of up to 32 MB in each thread's heap, and so grow for long."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 4 * 2**20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 16 * 2**20)
