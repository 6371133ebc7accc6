"""Settings that affect the whole process. Only the commands make them, and the API does not."""

import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # These are glibc's numbers for the two settings.


def collect_garbage_seldom() -> None:
    """Raises the collector's threshold, since importing and tracing make many lasting objects."""
    gc.set_threshold(50_000)


def return_freed_memory() -> None:
    """Makes glibc give large blocks back to the system as soon as they are freed.

    Otherwise each thread's heap keeps freed arrays of up to 32 MB, and memory grows for a long
    time.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 4 * 2**20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 16 * 2**20)
