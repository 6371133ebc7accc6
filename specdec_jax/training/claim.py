"""Locks a folder for a job that all hosts run together."""

import contextlib
from collections.abc import Iterator

from specdec_jax.engine import hosts
from specdec_jax.files.lock import lock_folder
from specdec_jax.files.paths import Path
from specdec_jax.training.records import Record, require_ours


@contextlib.contextmanager
def claimed(folder: Path, record: Record) -> Iterator[None]:
    """Locks the folder for a run or for distilled data, whichever the `record` stands for.

    It refuses a folder with files that no such job wrote, and one that another job is writing.
    """
    require_ours(folder, record)
    with lock_folder(folder) if hosts.is_first() else contextlib.nullcontext():
        hosts.wait()
        yield
