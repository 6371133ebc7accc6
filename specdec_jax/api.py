"""Text in, results out."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import jax

from specdec_jax.decoding.accept import Relaxation
from specdec_jax.decoding.batching import batch_rows
from specdec_jax.decoding.engine import Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import load_drafter, read_card
from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions

_BUILT_IN: dict[str, Drafter | None] = {"auto": CopyDrafter(), "copy": CopyDrafter(), "none": None}
# Sources are sorted by length within this many batches, and answered after each such window.
_WINDOW_BATCHES = 8
# A CPU verifies about this many positions for the price of reading the weights. Past that each
# draft costs nearly what a greedy token does, so a batch gets fewer drafts by default.
_CPU_POSITIONS = 16


@dataclasses.dataclass(frozen=True)
class Result:
    text: str
    ids: list[int]
    """Without the decoder's start token, with the end token."""
    steps: int
    """The verifier's decoder passes."""
    finish_reason: Literal["eos", "length", "empty"]
    """An end token, the cap on new tokens, or a blank source, which is not decoded."""
    truncated: bool
    """Whether the source was cut to fit."""


class SpecDec:
    """An encoder-decoder with a drafter. Make one with `from_pretrained`."""

    def __init__(self, model: Pretrained, drafter: Drafter | None, trained_prefix: str | None):
        self._model = model
        self._engine = Engine(model.verifier, drafter)
        self._trained_prefix = trained_prefix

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
        drafter = "none" if drafter is None else drafter
        if isinstance(drafter, str) and drafter in _BUILT_IN:
            return cls(Pretrained.load(os.fspath(model), dtype), _BUILT_IN[drafter], None)
        card = read_card(Path(drafter))
        loaded = Pretrained.load(os.fspath(model), dtype)
        return cls(loaded, load_drafter(Path(drafter), loaded.name, loaded.verifier), card.prefix)

    def generate(self, texts: str | Iterable[str], **options: Any) -> list[Result]:
        """One result for each text, in order. The options are `specdec decode`'s, as keywords:

        prefix, batch_size, block_size, beta, tau, max_new_tokens, min_new_tokens,
        no_repeat_ngram_size, repetition_penalty and max_source_tokens.
        """
        rows = [texts] if isinstance(texts, str) else list(texts)
        for index, text in enumerate(rows):
            require(isinstance(text, str), f"texts[{index}] is {type(text).__name__}, not text")
        return list(self._results(rows, DecodeOptions(**options)))

    def _results(self, texts: list[str], options: DecodeOptions) -> Iterator[Result]:
        """Checks the options and the sources at once, and decodes as results are asked for."""
        sources = self._model.encode([text for text in texts if text.strip()], options)
        rows = batch_rows(len(sources), options.batch_size)
        policy, window = self._policy(options, rows), rows * _WINDOW_BATCHES
        if self._trained_prefix not in (None, options.prefix):
            warnings.warn(
                f"the drafter was trained with the prefix {self._trained_prefix!r}, "
                f"and may guess badly with {options.prefix!r}",
                stacklevel=3,
            )

        def decode() -> Iterator[Result]:
            for first in range(0, len(sources), window):
                part = sources[first : first + window]
                outputs = self._engine.decode([source.ids for source in part], policy, rows)
                for source, output in zip(part, outputs, strict=True):
                    yield Result(
                        text=self._model.tokenizer.decode(output.ids),
                        ids=output.ids,
                        steps=output.steps,
                        finish_reason="eos"
                        if output.ids[-1] in policy.rules.end_tokens
                        else "length",
                        truncated=source.truncated,
                    )

        decoded = decode()
        return (next(decoded) if t.strip() else Result("", [], 0, "empty", False) for t in texts)

    def _policy(self, options: DecodeOptions, rows: int) -> Policy:
        rules, drafter = self._model.rules(options), self._engine.drafter
        if drafter is None:
            return Policy(rules)
        relaxation = Relaxation(int(options.beta), float(options.tau)) if options.beta > 1 else None
        k = options.block_size
        if k is None:
            k = drafter.block_size
            # Relaxed output depends on k, so there k must not depend on the batch.
            if relaxation is None and jax.default_backend() == "cpu":
                k = min(k, max(_CPU_POSITIONS // rows - 1, 0))
        require(
            k <= (drafter.max_block_size or k),
            f"--block-size is {k}, but this drafter drafts at most {drafter.max_block_size}",
        )
        return Policy(rules, relaxation, k)
