"""The Python interface: text in, results out."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from specdec_jax.errors import require
from specdec_jax.generator import Generator, Result
from specdec_jax.options import DecodeOptions

__all__ = ["Result", "SpecDec"]


class SpecDec:
    """An encoder-decoder with a drafter. Make one with `from_pretrained`."""

    def __init__(self, generator: Generator):
        self._generator = generator

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        drafter: str | os.PathLike[str] | None = "auto",
        *,
        dtype: str = "float32",
    ) -> "SpecDec":
        """Loads a T5, Flan-T5 or BART checkpoint by hub id or from a folder.

        `drafter` is "auto", "none", "copy", or the output folder of `specdec train`.
        `dtype` is "float32" or "bfloat16".
        """
        return cls(Generator.load(os.fspath(model), "none" if drafter is None else drafter, dtype))

    def generate(self, texts: str | Iterable[str], **options: Any) -> list[Result]:
        """One result for each text, in order. The options are `specdec decode`'s, as keywords:

        prefix, batch_size, block_size, beta, tau, max_new_tokens, min_new_tokens,
        no_repeat_ngram_size, repetition_penalty and max_source_tokens.
        """
        rows = [texts] if isinstance(texts, str) else list(texts)
        for index, text in enumerate(rows):
            require(isinstance(text, str), f"texts[{index}] is {type(text).__name__}, not text")
        known = [field.name for field in dataclasses.fields(DecodeOptions)]
        for name in options:
            require(name in known, f"there is no option {name!r}; there are {', '.join(known)}")
        return list(self._generator.results(rows, DecodeOptions(**options)))
