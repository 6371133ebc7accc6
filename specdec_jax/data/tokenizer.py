"""Text to ids and back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from specdec_jax.errors import SpecDecError, explained


@dataclasses.dataclass(frozen=True)
class Encoded:
    ids: list[int]
    truncated: bool


class Tokenizer:
    def __init__(self, path: Path):
        with explained(f"{path} is not a tokenizer"):
            self._backend = tokenizers.Tokenizer.from_file(str(path))
        self._backend.no_padding()
        # Like SentencePiece and transformers 5, and unlike Flan-T5's file, make no token of a
        # trailing space.
        if isinstance(split := self._backend.pre_tokenizer, pre_tokenizers.Metaspace):
            steps = [pre_tokenizers.WhitespaceSplit(), split]
            self._backend.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def encode(self, text: str, limit: int) -> Encoded:
        """At most `limit` ids. A text that is cut keeps its special tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecDecError(f"a source holds half a character: {text[:60]!r}") from error
        self._backend.enable_truncation(limit)
        encoding = self._backend.encode(text)
        return Encoded(encoding.ids, bool(encoding.overflowing))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)
