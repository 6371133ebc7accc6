"""Where a job's rows go. A file holds whole rows whenever it is closed."""

import codecs
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from specdec_jax.errors import SpecDecError
from specdec_jax.files.paths import Path, has_content, is_remote, open_bytes

Write = Callable[[bytes], None]
# A bucket's object is sent whole: at most this often, and for at most this share of the time.
_UPLOAD_SECONDS, _UPLOAD_SHARE = 60, 0.05


def stored_rows(path: Path, table: bool = False) -> Iterator[bytes]:
    """What an earlier run wrote. The last row may be a part of one, with no newline.

    A table's row goes on while a quote is open, and its first has the header before it.
    """
    if not has_content(path):
        return
    row, owed = b"", 1 + table  # the lines that must end outside quotes
    with open_bytes(path, "r") as file:
        for line in file:
            hint = (
                not row and owed == 2 and line.removeprefix(codecs.BOM_UTF8)[:4].lower() == b"sep="
            )
            row += line
            owed -= not (table and (hint or row.count(b'"') % 2))
            if not owed:
                yield row
                row, owed = b"", 1
    if row:
        yield row.rstrip(b"\n")


def open_output(
    path: Path | None, resume: bool, table: bool = False
) -> contextlib.AbstractContextManager[Write]:
    """Gives a function that writes one row. With `resume`, it goes after the file's whole rows."""
    if path is None:
        return contextlib.nullcontext(_to_stdout)
    kept = (row for row in stored_rows(path, table) if row.endswith(b"\n")) if resume else None
    return _in_a_bucket(path, kept) if is_remote(path) else _in_a_file(path, kept)


def _to_stdout(row: bytes) -> None:
    try:
        sys.stdout.buffer.write(row)
        sys.stdout.buffer.flush()
    except OSError:
        # Point it at nothing, or Python tries again at exit and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextlib.contextmanager
def _in_a_file(path: Path, kept: Iterator[bytes] | None) -> Iterator[Write]:
    size = sum(map(len, kept or ()))

    def write(row: bytes) -> None:
        nonlocal size
        try:
            written = 0
            while written < len(row):
                written += file.write(row[written:])
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            with contextlib.suppress(OSError):  # a device cannot be cut
                file.truncate(size)
            raise SpecDecError(
                f"cannot write {path}: {error.strerror}; the finished rows are kept, "
                "and --resume goes on from them"
            ) from error
        size += written

    with open(path, "ab" if kept else "wb", buffering=0) as file:  # noqa: PTH123
        if has_content(path):
            file.truncate(size)
        yield write


@contextlib.contextmanager
def _in_a_bucket(path: Path, kept: Iterator[bytes] | None) -> Iterator[Write]:
    """An object cannot grow, so the rows gather in a local file."""
    due = time.monotonic() + _UPLOAD_SECONDS

    def upload() -> None:
        nonlocal due
        began = time.monotonic()
        rows.seek(0)
        with open_bytes(path, "w") as file:
            shutil.copyfileobj(rows, file)
        due = began + max(_UPLOAD_SECONDS, (time.monotonic() - began) / _UPLOAD_SHARE)

    def write(row: bytes) -> None:
        rows.write(row)
        if time.monotonic() >= due:
            upload()

    with tempfile.TemporaryFile() as rows:
        rows.writelines(kept or ())
        upload()  # so that no earlier job's rows are left for this one to resume from
        try:
            yield write
        finally:
            upload()
