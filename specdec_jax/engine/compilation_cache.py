"""Keeps compiled programs on disk between runs."""

import contextlib
import os
import pathlib
import zlib

import jax
from jax.experimental.compilation_cache import compilation_cache

from specdec_jax.files.paths import Path, cache_folder, is_remote

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_LAST_CHECK = ".last-check"  # Entries that are older than this file are known to be complete.
MOST_BYTES, MOST_ENTRIES = 2**30, 4000  # The folder keeps no more than this.


def keep_compiled_code() -> None:
    """Turns on JAX's cache of compiled programs, unless the user has set it up already."""
    folder = cache_folder() / "compiled"
    if _folder_in_use() is None and _suits_this_job(folder):
        if not is_remote(folder):  # An object in a bucket appears only once it is complete.
            with contextlib.suppress(OSError):  # The folder may be missing or read-only.
                remove_truncated_entries(pathlib.Path(folder))
        compilation_cache.set_cache_dir(str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        compilation_cache.reset_cache()
        prune_cache()
    in_use = _folder_in_use()
    if in_use and is_remote(Path(in_use)):
        # JAX would put XLA's autotuning results in a subfolder, and XLA cannot open a bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _folder_in_use() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def prune_cache() -> None:
    """Deletes the entries that have been unused for longest, until the folder is within its limits.

    A bucket, and a folder that the user gave to JAX, are left alone.
    """
    folder = cache_folder() / "compiled"
    if is_remote(folder) or _folder_in_use() != str(folder):
        return
    with contextlib.suppress(OSError):  # The folder is read-only, or another run is pruning it.
        entries = [(entry, entry.stat()) for entry in pathlib.Path(folder).glob("*-cache")]
        entries.sort(key=lambda pair: max(pair[1].st_atime_ns, pair[1].st_mtime_ns), reverse=True)
        total = 0
        for count, (entry, status) in enumerate(entries, 1):
            total += status.st_size
            if total > MOST_BYTES or count > MOST_ENTRIES:
                entry.unlink(missing_ok=True)


def _suits_this_job(folder: Path) -> bool:
    """Returns whether the cache is both safe and useful for the processes of this job.

    JAX writes entries from the first process alone, so the others gain only from a folder that
    they all see. On GPUs the processes also split autotuning between them. If one finds an entry
    that another misses, the other waits 24 hours for results that the first never computes.
    """
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return True
    return is_remote(folder) and jax.default_backend() != "gpu"


def remove_truncated_entries(folder: pathlib.Path) -> None:
    """Deletes the entries that a killed run left incomplete, so that JAX writes them again.

    JAX writes an entry in place and never replaces one. Each entry is checked only once.
    """
    last_check, this_check = folder / _LAST_CHECK, folder / f"{_LAST_CHECK}-{os.getpid()}"
    checked_until = last_check.stat().st_mtime_ns if last_check.exists() else 0
    this_check.touch()  # It is made first, so an entry that is written meanwhile counts as new.
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another run has just deleted it.
            if entry.stat().st_mtime_ns >= checked_until and not _is_complete(entry.read_bytes()):
                entry.unlink()
    this_check.replace(last_check)


def _is_complete(entry: bytes) -> bool:
    """JAX compresses an entry with Zstandard if Python has it, and otherwise with zlib."""
    try:
        if entry.startswith(_ZSTD_MAGIC):
            import pyarrow

            pyarrow.input_stream(pyarrow.py_buffer(entry), compression="zstd").read()
        else:
            zlib.decompress(entry)
    except (OSError, zlib.error):
        return False
    return True
