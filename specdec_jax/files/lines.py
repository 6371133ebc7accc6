"""The lines of a file or a pipe, each with its place."""

import select
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from specdec_jax.errors import require
from specdec_jax.files.encoding import decode_utf8

LONGEST_ROW = 1_000_000  # This is in bytes.
_CHUNK = 1 << 16
_PATIENCE_SECONDS = 0.02  # A pipe that is silent for this long has paused.
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Line(NamedTuple):
    text: str
    """It has no byte-order mark, and no newline at its end."""
    place: str
    had_byte_order_mark: bool
    ends_burst: bool
    """True if the next line has not been typed or piped yet."""


def read_lines(file: IO[Any], name: str) -> Iterator[Line]:
    """Yields the decoded lines of a file. Only a newline ends a line."""
    for number, (data, ends_burst) in enumerate(_split(file), 1):
        place = f"{name}, line {number}"
        require(len(data) <= LONGEST_ROW, f"{place} is over 1 MB; give one source a line")
        yield Line(decode_utf8(data, place), place, data.startswith(_BYTE_ORDER_MARK), ends_burst)


def _split(file: IO[Any]) -> Iterator[tuple[bytes, bool]]:
    """Yields each line, and whether reading the next would block. It stops at an overlong line."""
    piped = not file.seekable()
    read = file.read1 if piped else file.read  # type: ignore[attr-defined]
    lines: list[bytes] = []
    rest = b""
    while len(rest) <= LONGEST_ROW and (chunk := read(_CHUNK)):
        *new, rest = (rest + chunk).split(b"\n")
        lines += new
        # The last line is held back until we know whether another whole line follows at once.
        for line in lines[:-1]:
            yield line, False
        lines = lines[-1:]
        if lines and piped and not select.select([file], [], [], _PATIENCE_SECONDS)[0]:
            yield lines.pop(), True
    if rest:
        lines.append(rest)
    for line in lines:
        yield line, False
