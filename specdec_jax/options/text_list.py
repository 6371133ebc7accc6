"""Texts that a Python caller passes in the place of an input file."""

import io
from collections.abc import Iterable, Iterator, Mapping

from specdec_jax.errors import flag, require
from specdec_jax.files.encoding import check_text
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Row, Rows, trimmed


class TextList:
    """It reads as a file's `Rows` do, and messages name each text by its index, as in input[3]."""

    repeatable = True

    def __init__(self, name: str, texts: Iterable[str]):
        require(
            isinstance(texts, Iterable) and not isinstance(texts, Mapping | bytes),
            f"{name} must be a file's path or a list of texts, not {type(texts).__name__}",
        )
        self._name = name
        self._rows = []
        for index, text in enumerate(texts):
            place = f"{name}[{index}]"
            require(isinstance(text, str), f"{place} is {type(text).__name__}, not text")
            check_text(text, place)
            is_line = isinstance(texts, io.TextIOBase) or text.endswith("\n")
            self._rows.append(Row.of(trimmed(text) if is_line else text.strip(), place))

    def __str__(self) -> str:
        return self._name

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)


def rows_of(source: Path | TextList | None, field: str | None, option: str) -> Rows | TextList:
    """Returns the texts of a file or a list. `option` is the name under which `field` was given."""
    if isinstance(source, TextList):
        require(not field, f"{flag(option)} names a key in a file, but {source} is a list of texts")
        return source
    return Rows(source, field)
