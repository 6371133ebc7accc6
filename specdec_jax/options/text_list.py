"""Texts that a Python caller passes in the place of an input file."""

from collections.abc import Iterable, Iterator, Mapping

from specdec_jax.errors import flag, require
from specdec_jax.files.encoding import check_text
from specdec_jax.files.examples import Example
from specdec_jax.files.paths import Path
from specdec_jax.files.python_inputs import examples_of
from specdec_jax.files.rows import Rows


class TextList:
    """It reads as a file's `Rows` do, and messages name each text by its index, as in input[3]."""

    repeatable = True

    def __init__(self, name: str, texts: Iterable[str]):
        require(
            isinstance(texts, Iterable) and not isinstance(texts, Mapping | bytes),
            f"{name} must be a file's path or a list of texts, not {type(texts).__name__}",
        )
        self._name = name
        self._examples = []
        for example in examples_of(texts, name):
            require(isinstance(example.source, str), f"{example.place} is token ids, not text")
            check_text(str(example.source), example.place)
            self._examples.append(example)

    def __str__(self) -> str:
        return self._name

    def __iter__(self) -> Iterator[Example]:
        return iter(self._examples)


def rows_of(source: Path | TextList | None, field: str | None, option: str) -> Rows | TextList:
    """Returns the texts of a file or a list. `option` is the name under which `field` was given."""
    if isinstance(source, TextList):
        require(not field, f"{flag(option)} names a key in a file, but {source} is a list of texts")
        return source
    return Rows(source, field)
