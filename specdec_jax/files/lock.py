"""Locks an output, so that only one run writes it. A killed run leaves no lock in the way."""

import contextlib
import os
import pathlib
import sys
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from specdec_jax.errors import SpecDecError, require
from specdec_jax.files.paths import Path, absolute, is_remote, is_stream

LOCK = ".specdec-lock"
# A bucket's lock is rewritten this often, and has expired once it misses this many heartbeats.
_BEAT_SECONDS, _MISSED_BEATS = 5.0, 4


def lock_file(path: Path | None) -> contextlib.AbstractContextManager[None]:
    if path is None or is_stream(path):
        return contextlib.nullcontext()
    target = absolute(path)
    return _locked(target.with_name(f".{target.name}{LOCK}"), path)


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if the run writes nothing there."""
    if is_remote(folder):
        made = []
    else:
        require(folder.is_dir() or not folder.exists(), f"{folder} is a file, not a folder")
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder / LOCK, folder):
            yield
    finally:
        with contextlib.suppress(OSError):  # The folder is not empty.
            for path in made:
                pathlib.Path(path).rmdir()


def _locked(lock: Path, output: Path) -> contextlib.AbstractContextManager[None]:
    refusal = f"another run is writing {output}; wait for it, stop it, or choose another output"
    return _bucket_lease(lock, refusal) if is_remote(lock) else _local_lock(lock, refusal)


@contextlib.contextmanager
def _local_lock(path: Path, refusal: str) -> Iterator[None]:
    """Holds a lock that the operating system releases when this process ends."""
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise SpecDecError(refusal) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def _bucket_lease(path: Path, refusal: str) -> Iterator[None]:
    """Holds a lease, since a bucket has no locks.

    A live run keeps changing the lock's object, so the hosts' clocks need not agree.
    """
    name, released = uuid.uuid4().hex, threading.Event()

    def read() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    def renew() -> None:
        path.write_text(f"{name} {time.monotonic()}")

    def beat() -> None:
        while not released.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # The next heartbeat tries again.
                if (holder := read()) and not holder.startswith(name):
                    # This run stalled and was replaced. Closing its files would undo the other's.
                    print(f"specdec: error: {refusal}", file=sys.stderr, flush=True)
                    os._exit(2)
                renew()

    found = read()
    for _ in range(_MISSED_BEATS if found else 0):
        time.sleep(_BEAT_SECONDS)
        require(read() in (found, ""), refusal)
    renew()
    time.sleep(_BEAT_SECONDS / 5)  # Of two runs that start together, the later writer wins.
    require(read().startswith(name), refusal)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        path.unlink(missing_ok=True)
