"""The user's input as examples, from text, JSON Lines, a table, Parquet or a TFDS split."""

import contextlib
import dataclasses
import itertools
import math
import pathlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from specdec_jax.errors import SpecDecError, explained, require, shown, warn
from specdec_jax.files import datasets, parquet, suffixes, tables
from specdec_jax.files.encoding import check_text, decode_utf8, json_object
from specdec_jax.files.examples import Example
from specdec_jax.files.json_records import parse_record
from specdec_jax.files.lines import Line, read_lines
from specdec_jax.files.paths import Path, is_remote, open_bytes


def trimmed(line: str) -> str:
    """Returns a line of a file without its byte-order mark and the spaces at its ends."""
    return line.removeprefix("\ufeff").strip()


@dataclasses.dataclass(frozen=True)
class Rows:
    """One example for each row of `path`, or of standard input.

    Spaces at the ends of a text are dropped, and a blank line or a null gives a blank source.
    """

    path: Path | None
    field: str | None = None
    """The key or the column that holds the source."""
    target_field: str | None = None
    """The key or the column that holds the target, if the same rows have one."""

    def __str__(self) -> str:
        return str(self.path or "standard input")

    @property
    def repeatable(self) -> bool:
        """Whether it can be read twice, as a pipe cannot."""
        if self.path is None:
            return False
        if datasets.is_dataset(self.path) or is_remote(self.path):
            return True
        return not (path := pathlib.Path(self.path)).is_fifo() and not path.is_char_device()

    @property
    def suffix(self) -> str:
        return suffixes.suffix_of(self.path)

    def __iter__(self) -> Iterator[Example]:
        if self.path and datasets.is_dataset(self.path):
            require(self.field, f"{self} needs --field, the name of the feature to read")
            for example in self._of_records(datasets.records(self.path)):
                # A dataset's other features may be arrays, which are not written back.
                yield dataclasses.replace(example, record=None)
            return
        with self._opened() as file, explained(f"cannot read {self}"):
            if self.suffix in suffixes.PARQUET:
                yield from self._of_records(parquet.records(file, str(self)))
            elif self.suffix in suffixes.TABLES:
                yield from self._of_table(read_lines(file, str(self)))
            else:
                yield from self._of_lines(read_lines(file, str(self)))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self.path is None:
            require(sys.stdin, "standard input is closed; give --input")
            yield sys.stdin.buffer
            return
        suffixes.require_readable(self.path)
        with open_bytes(self.path, "r") as file:
            if codec := suffixes.codec_of(self.path):
                from fsspec.compression import compr  # It is slow to import.

                with compr[codec](file, mode="rb") as decompressed:
                    yield decompressed
            else:
                yield file

    def _of_lines(self, lines: Iterator[Line]) -> Iterator[Example]:
        # A decompressor hides whether more of a pipe has arrived, so any read might block.
        may_block = bool(self.path and suffixes.codec_of(self.path) and not self.repeatable)
        is_first = True
        for line in lines:
            text, ends_burst = trimmed(line.text), line.ends_burst or may_block
            if text and is_first:
                self._check_first(text, line.place)
                is_first = False
            if text and self.field:
                yield self._of_record(parse_record(text, line.place), line.place, ends_burst)
            else:
                target = "" if self.target_field else None
                yield Example(text, line.place, target, ends_burst=ends_burst)

    def _of_table(self, lines: Iterator[Line]) -> Iterator[Example]:
        fields = [field for field in (self.field, self.target_field) if field]
        # A row may span lines, so in a pipe we cannot tell whether the next one has arrived whole.
        may_block = not self.repeatable
        for row, place in tables.read(lines, str(self), self.suffix, fields):
            target = row.cell(self.target_field) if self.target_field else None
            yield Example(row.cell(fields[0]), place, target, row, ends_burst=may_block)

    def _of_records(self, records: Iterator[dict[str, Any]]) -> Iterator[Example]:
        for number, record in enumerate(records, 1):
            if not self.field:
                raise SpecDecError(
                    f"{self} is a table; name the column of the text in --field, "
                    f"one of: {', '.join(_fields(record))}"
                )
            yield self._of_record(record, f"{self}, row {number}")

    def _of_record(self, record: dict[str, Any], place: str, ends_burst: bool = False) -> Example:
        source = _text_of(record, self.field or "", place)
        target = _text_of(record, self.target_field, place) if self.target_field else None
        return Example(source, place, target, record, ends_burst)

    def _check_first(self, text: str, place: str) -> None:
        """Refuses or warns if the first line shows that the file is being read in the wrong way."""
        if "\r" in text:
            warn(f"{place} holds carriage returns; only a newline ends a row", stacklevel=2)
        require(
            not (self.field and text.startswith("[")),
            f"{place} is not a JSON object but an array; give one record a line, as JSON Lines has",
        )
        if self.field or not text.startswith(("{", "[")):
            return
        named_json = self.suffix in suffixes.JSON_LINES
        try:
            keys = ", ".join(_fields(json_object(text, place)))
        except SpecDecError:
            require(not named_json, f"{self} is JSON; give it one record a line, and --field")
            return
        advice = f"{self} holds JSON records; name the key of the text in --field, one of: {keys}"
        require(not named_json, advice)
        warn(advice, stacklevel=2)  # This is no error, since some models do read JSON.


def _text_of(record: Mapping[str, Any], field: str, place: str) -> str:
    """Returns the text under a key. The dots of a name such as translation.en lead inwards."""
    value: Any = record
    for key in [field] if field in record else field.split("."):
        if not (isinstance(value, Mapping) and key in value):
            known = ", ".join(_fields(record))
            raise SpecDecError(f"{place} has no field {field!r}; it has: {known}")
        value = value[key]
        # Python's json module writes a missing value of pandas as NaN.
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
    if isinstance(value, bytes):
        value = decode_utf8(value, place)
    if not isinstance(value, str):
        raise SpecDecError(f"{place}: the field {field!r} is not text, but {shown(value)}")
    check_text(value, place)
    return value.strip()


def _fields(record: Mapping[str, Any]) -> Iterator[str]:
    """Yields a record's keys. A nested record's keys are given as `outer.inner`."""
    for key, value in record.items():
        if isinstance(value, Mapping) and value:
            yield from (f"{key}.{name}" for name in value)
        else:
            yield key


@dataclasses.dataclass(frozen=True)
class ParallelRows:
    """Sources with their targets. It can be used wherever `Rows` is read."""

    sources: Rows
    targets: Rows

    def __str__(self) -> str:
        return str(self.sources)

    def __iter__(self) -> Iterator[Example]:
        return pairs(self.sources, self.targets)

    @property
    def repeatable(self) -> bool:
        return self.sources.repeatable and self.targets.repeatable


def pairs(sources: Iterable[Example], targets: Iterable[Example]) -> Iterator[Example]:
    """Yields each source with its target. Files of unequal length are refused at the end."""
    if (
        isinstance(sources, Rows)
        and isinstance(targets, Rows)
        and sources.path == targets.path
        and sources.field
        and targets.field
    ):
        yield from dataclasses.replace(sources, target_field=targets.field)
        return
    source_count = target_count = 0
    for source, target in itertools.zip_longest(sources, targets):
        if source is not None:
            source_count += 1
        if target is not None:
            target_count += 1
        if source_count == target_count:
            ends_burst = source.ends_burst or target.ends_burst
            yield dataclasses.replace(source, target=target.source, ends_burst=ends_burst)
    require(
        source_count == target_count,
        f"parallel files must have equal line counts, but {sources} has {source_count} "
        f"and {targets} has {target_count}",
    )
