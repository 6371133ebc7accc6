"""The user's input, a row at a time: lines of text, JSON Lines, or a TFDS split."""

import contextlib
import dataclasses
import itertools
import pathlib
import select
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from specdec_jax.errors import SpecDecError, require, shown
from specdec_jax.files import datasets, tables
from specdec_jax.files.encoding import check_text, decode_utf8, json_object
from specdec_jax.files.paths import Path, is_remote

LONGEST_ROW = 1_000_000  # bytes
_CHUNK = 1 << 16
_PATIENCE_SECONDS = 0.02
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Row(str):
    """A text that knows where it came from, so that a later message can say so."""

    place: str
    record: Any  # the JSON object or the table's row that it is a field of, if it is one
    target: str | None  # the text that its output starts with, or that is scored

    @classmethod
    def of(cls, text: str, place: str, record: Any = None, target: str | None = None) -> "Row":
        row = cls(text)
        row.place, row.record, row.target = place, record, target
        return row


def place_of(text: str) -> str:
    return text.place if isinstance(text, Row) else f"the text {shown(text)}"


def trimmed(line: str) -> str:
    """A line of a file, without its byte-order mark and the spaces at its ends."""
    return line.removeprefix("\ufeff").strip()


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

    @property
    def is_table(self) -> bool:
        return self.path is not None and self.path.suffix.lower() in tables.DELIMITERS

    def with_pauses(self) -> Iterator[str | None]:
        """The rows, and None wherever the next has not been typed or piped yet."""
        if self.path and datasets.is_dataset(self.path):
            require(self.field, f"{self} needs --field, the name of the feature to read")
            for number, record in enumerate(datasets.records(self.path), 1):
                where = f"{self}, row {number}"
                yield Row.of(self._field_of(record, where), where)
            return
        require(self.path or sys.stdin, "standard input is closed; give --input")
        opened = self.path.open("rb") if self.path else contextlib.nullcontext(sys.stdin.buffer)
        with opened as file:
            if self.path and self.is_table:
                rows = tables.read(filter(None, self._numbered(file)), self.path, self.field)
                yield from (Row.of(*row) for row in rows)
                return
            first = True
            for line in self._numbered(file):
                if line is None:
                    yield None
                    continue
                where, own = line[1], None
                text = trimmed(decode_utf8(*line))
                if text and first:
                    self._check_first(text, where)
                    first = False
                if text and self.field:
                    text = self._field_of(own := json_object(text, where), where)
                yield Row.of(text, where, own)

    def _numbered(self, file: IO[Any]) -> Iterator[tuple[bytes, str] | None]:
        """Each line, and where it is."""
        numbers = itertools.count(1)
        for line in _lines(file):
            where = "" if line is None else f"{self}, line {next(numbers)}"
            require(
                len(line or b"") <= LONGEST_ROW, f"{where} is over 1 MB; give one source a line"
            )
            yield None if line is None else (line, where)

    def _check_first(self, text: str, where: str) -> None:
        """The first line shows whether the file is being read in the wrong way."""
        if "\r" in text:
            warnings.warn(
                f"{where} holds carriage returns; only a newline ends a row", stacklevel=2
            )
        if self.field or not text.startswith(("{", "[")):
            return
        named_json = self.path is not None and self.path.suffix.lower() in _JSON_SUFFIXES
        try:
            keys = ", ".join(_fields(json_object(text, where)))
        except SpecDecError:
            require(not named_json, f"{self} is JSON; give it one record a line, and --field")
            return
        advice = f"{self} holds JSON records; name the key of the text in --field, one of: {keys}"
        require(not named_json, advice)
        warnings.warn(advice, stacklevel=2)  # some models do read JSON

    def _field_of(self, record: Mapping[str, Any], where: str) -> str:
        field = self.field or ""
        value: Any = record
        for key in [field] if field in record else field.split("."):  # dots lead into a record
            known = value if isinstance(value, Mapping) else {}
            require(
                key in known,
                f"{where} has no field {field!r}; it has: {', '.join(_fields(record))}",
            )
            value = known[key]
        if isinstance(value, bytes):
            value = decode_utf8(value, where)
        require(isinstance(value, str), f"{where}: the field {field!r} is not text")
        check_text(value, where)
        return value.strip()


def survey(rows: Iterable[Any]) -> tuple[int, int]:
    """Reads and checks every `Row`. Gives their number and a checksum."""
    count = checksum = 0
    for row in rows:
        text = f"{row}\n" if row.target is None else f"{row}\n{row.target}\n"
        count, checksum = count + 1, zlib.crc32(text.encode(), checksum)
    return count, checksum


def _fields(record: Mapping[str, Any]) -> Iterator[str]:
    """Its keys, with those of the records directly in it."""
    for key, value in record.items():
        inner = value if isinstance(value, Mapping) else ()
        yield from [f"{key}.{name}" for name in inner] or [key]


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
