"""Takes a folder for a job that all hosts run together."""

import contextlib
from collections.abc import Iterator

from specdec_jax.files.lock import lock_folder
from specdec_jax.files.paths import Path
from specdec_jax.runtime import hosts
from specdec_jax.training.records import Record, require_ours


@contextlib.contextmanager
def claimed(folder: Path, record: Record) -> Iterator[None]:
    """Refuses a folder of someone's other files, or one that another run is writing."""
    require_ours(folder, record)
    with lock_folder(folder) if hosts.is_first() else contextlib.nullcontext():
        hosts.wait()
        yield
