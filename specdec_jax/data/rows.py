"""The user's input, a row at a time: lines of text, JSON Lines, or a TFDS split."""

import contextlib
import dataclasses
import itertools
import pathlib
import select
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from specdec_jax.data import datasets
from specdec_jax.data.paths import Path, is_remote
from specdec_jax.data.text import check_text, decode_utf8, json_object
from specdec_jax.errors import SpecDecError, require

LONGEST_ROW = 1_000_000  # bytes
_CHUNK = 1 << 16
_PATIENCE_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Rows:
    """One text for each line of `path`, or of stdin; with `field`, that key of each record.

    Only a newline ends a row. Spaces at the ends are dropped, and a blank line stays as "".
    """

    path: Path | None
    field: str | None = None

    def __str__(self) -> str:
        return str(self.path or "standard input")

    def __iter__(self) -> Iterator[str]:
        return (row for row in self.with_pauses() if row is not None)

    @property
    def repeatable(self) -> bool:
        """Whether it can be read twice, as a pipe cannot."""
        if self.path is None:
            return False
        if datasets.is_dataset(self.path) or is_remote(self.path):
            return True
        return not (path := pathlib.Path(self.path)).is_fifo() and not path.is_char_device()

    def survey(self) -> tuple[int, int]:
        """Reads and checks every row. Gives their number and a checksum."""
        count = checksum = 0
        for row in self:
            count, checksum = count + 1, zlib.crc32(f"{row}\n".encode(), checksum)
        return count, checksum

    def with_pauses(self) -> Iterator[str | None]:
        """The rows, and None wherever the next has not been typed or piped yet."""
        if self.path and datasets.is_dataset(self.path):
            require(self.field, f"{self} needs --field, the name of the feature to read")
            for number, record in enumerate(datasets.records(self.path), 1):
                yield self._field_of(record, f"{self}, row {number}")
            return
        stdin = contextlib.nullcontext(sys.stdin.buffer)
        with self.path.open("rb") if self.path else stdin as file:
            number = 0
            for line in _lines(file):
                number += line is not None
                yield None if line is None else self._row(line, f"{self}, line {number}")

    def _row(self, line: bytes, where: str) -> str:
        require(len(line) <= LONGEST_ROW, f"{where} is over 1 MB; give one source a line")
        text = decode_utf8(line, where).strip()
        if "\r" in text and where.endswith(", line 1"):
            warnings.warn(
                f"{where} holds carriage returns; only a newline ends a row", stacklevel=2
            )
        return self._field_of(json_object(text, where), where) if self.field and text else text

    def _field_of(self, record: Mapping[str, Any], where: str) -> str:
        field = self.field or ""
        require(field in record, f"{where} has no field {field!r}; it has: {', '.join(record)}")
        value = record[field]
        if isinstance(value, bytes):
            value = decode_utf8(value, where)
        require(isinstance(value, str), f"{where}: the field {field!r} is not text")
        check_text(value, where)
        return value.strip()


def _lines(file: IO[Any]) -> Iterator[bytes | None]:
    """Stops early, at the start of a line that is too long."""
    piped, rest = not file.seekable(), b""
    read = file.read1 if piped else file.read  # type: ignore[attr-defined]
    while len(rest) <= LONGEST_ROW and (chunk := read(_CHUNK)):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
        if piped and not select.select([file], [], [], _PATIENCE_SECONDS)[0]:
            yield None
    if rest:
        yield rest


def pairs(sources: Rows, targets: Rows) -> Iterator[tuple[str, str]]:
    """The rows of two parallel files. Unequal counts are refused at the end."""
    counts = [0, 0]
    for source, target in itertools.zip_longest(sources, targets):
        counts = [counts[0] + (source is not None), counts[1] + (target is not None)]
        if counts[0] == counts[1]:
            yield source, target
    if counts[0] != counts[1]:
        raise SpecDecError(
            f"parallel files must have equal line counts, but {sources} has {counts[0]} "
            f"and {targets} has {counts[1]}"
        )
