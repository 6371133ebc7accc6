"""Files that grow a piece at a time: local ones, objects in a bucket, and standard output."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Protocol

from specdec_jax.errors import SpecDecError
from specdec_jax.files.paths import PARTIAL, Path, has_content, is_remote, open_bytes


class GrowingFile(Protocol):
    def write(self, piece: bytes) -> None:
        """Appends the whole piece or, if the disk is full, none of it."""

    def publish(self) -> None:
        """Makes all that was written so far outlast this process."""


@contextlib.contextmanager
def open_growing(path: Path | None, keep: int = 0, advice: str = "") -> Iterator[GrowingFile]:
    """Cuts the file to its first `keep` bytes, and appends to those. None is standard output.

    `advice` ends the message of a failed write. The caller must `publish` before it leaves.
    """
    if path is None:
        yield _StandardOutput()
    elif is_remote(path):
        with tempfile.TemporaryFile() as copy:
            yield _BucketObject(path, copy, keep, advice)
    else:
        with open(path, "ab", buffering=0) as file:  # noqa: PTH123
            yield _LocalFile(path, file, keep, advice)


def replace_with(path: Path, content: IO[bytes]) -> None:
    """Copies `content` from its start. An interruption leaves the old file or the new one."""
    # A bucket's object appears only once it is whole.
    target = path if is_remote(path) else path.with_name(f"{path.name}{PARTIAL}")
    content.seek(0)
    with naming_failures(path), open_bytes(target, "w") as file:
        shutil.copyfileobj(content, file)
    if target != path:
        target.replace(path)


@contextlib.contextmanager
def naming_failures(path: Path, advice: str = "") -> Iterator[None]:
    """The error of a full disk names no file, so this gives one that does."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SpecDecError(f"cannot write {path}: {error.strerror or error}{advice}") from error


class _StandardOutput:
    def write(self, piece: bytes) -> None:
        try:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
        except OSError:
            # Point it at nothing, or Python tries again at exit and complains.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise

    def publish(self) -> None:
        """Each write has been flushed already."""


class _LocalFile:
    def __init__(self, path: Path, file: IO[bytes], keep: int, advice: str):
        self._path, self._file, self._size, self._advice = path, file, keep, advice
        if has_content(path):
            file.truncate(keep)

    def write(self, piece: bytes) -> None:
        written = 0
        with naming_failures(self._path, self._advice):
            try:
                while written < len(piece):
                    written += self._file.write(piece[written:])
            except OSError:
                if has_content(self._path):
                    self._file.truncate(self._size)
                raise
        self._size += written

    def publish(self) -> None:
        """The file has no buffer, so each write has reached the operating system already."""


class _BucketObject:
    """An object cannot grow, so the pieces gather in a local copy, which is uploaded whole."""

    def __init__(self, path: Path, copy: IO[bytes], keep: int, advice: str):
        self._path, self._copy, self._advice = path, copy, advice
        if keep:
            with open_bytes(path, "r") as file:
                shutil.copyfileobj(file, copy)
            copy.truncate(keep)
        self.publish()

    def write(self, piece: bytes) -> None:
        with naming_failures(self._path, self._advice):
            self._copy.seek(0, os.SEEK_END)  # An interrupted upload leaves it elsewhere.
            self._copy.write(piece)

    def publish(self) -> None:
        replace_with(self._path, self._copy)
