"""Texts through a model and a drafter: what the API and the commands share."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import jax

from specdec_jax.decoding.accept import Relaxation
from specdec_jax.decoding.batching import batch_rows
from specdec_jax.decoding.engine import Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.drafters.bundled import bundled_drafter
from specdec_jax.drafters.card import Card, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import load_drafter
from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions

_BUILT_IN: dict[str, Drafter | None] = {"auto": CopyDrafter(), "copy": CopyDrafter(), "none": None}
# Sources are sorted by length within this many batches, and answered after each such window.
_WINDOW_BATCHES = 8
# Up to about this many positions, a CPU step's cost is mostly reading the weights. Past that each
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


class Generator:
    def __init__(
        self,
        model: Pretrained,
        drafter: Drafter | None,
        trained_prefix: str | None = None,
        auto: bool = False,
    ):
        """With `auto`, a bundled drafter takes over for the prefix that it was trained with."""
        self.model = model
        self._engine = Engine(model.verifier, drafter)
        self._trained_prefix, self._auto = trained_prefix, auto
        self._by_prefix: dict[str, Engine] = {}

    @classmethod
    def load(cls, model: str, drafter: str | os.PathLike[str], dtype: str) -> "Generator":
        if isinstance(drafter, str) and drafter in _BUILT_IN:
            return cls(Pretrained.load(model, dtype), _BUILT_IN[drafter], auto=drafter == "auto")
        folder = locate(Path(drafter))
        require(
            folder.exists(),
            f"there is no drafter {drafter}: --drafter takes auto, none, copy, "
            "or the output folder of `specdec train`",
        )
        card = Card.read(folder)
        loaded = Pretrained.load(model, dtype)
        return cls(loaded, load_drafter(folder, model, loaded.verifier), card.prefix)

    def engine(self, options: DecodeOptions) -> Engine:
        prefix, verifier = options.prefix.strip(), self.model.verifier
        if self._auto and prefix not in self._by_prefix:
            drafter = bundled_drafter(verifier, prefix)
            self._by_prefix[prefix] = Engine(verifier, drafter) if drafter else self._engine
        return self._by_prefix.get(prefix, self._engine)

    def results(self, texts: list[str], options: DecodeOptions) -> Iterator[Result]:
        """Checks the options and the sources at once, and decodes as results are asked for."""
        sources = list(self.model.encode((text for text in texts if text.strip()), options))
        rows = batch_rows(len(sources), options.batch_size)
        policy, window = self.policy(options, len(sources)), rows * _WINDOW_BATCHES
        engine = self.engine(options)
        if self._trained_prefix not in (None, options.prefix):
            warnings.warn(
                f"the drafter was trained with the prefix {self._trained_prefix!r}, "
                f"and may guess badly with {options.prefix!r}",
                stacklevel=2,
            )

        def decode() -> Iterator[Result]:
            for first in range(0, len(sources), window):
                part = sources[first : first + window]
                outputs = engine.decode([source.ids for source in part], policy, rows)
                for source, output in zip(part, outputs, strict=True):
                    yield Result(
                        text=self.model.tokenizer.decode(output.ids),
                        ids=output.ids,
                        steps=output.steps,
                        finish_reason="eos"
                        if output.ids[-1] in policy.rules.end_tokens
                        else "length",
                        truncated=source.truncated,
                    )

        decoded = decode()
        return (next(decoded) if t.strip() else Result("", [], 0, "empty", False) for t in texts)

    def policy(self, options: DecodeOptions, count: int) -> Policy:
        """How to decode a job of `count` sources."""
        rules, drafter = self.model.rules(options), self.engine(options).drafter
        if drafter is None:
            return Policy(rules)
        relaxation = Relaxation(int(options.beta), float(options.tau)) if options.beta > 1 else None
        k = options.block_size
        if k is None:
            k = drafter.block_size
            # Relaxed output depends on k, so there k must not depend on the batch.
            if relaxation is None and jax.default_backend() == "cpu":
                rows = batch_rows(count, options.batch_size)
                k = min(k, max(_CPU_POSITIONS // rows - 1, 0))
        if self._auto:  # the user named no drafter, and so could not know its limit
            k = min(k, drafter.max_block_size or k)
        require(
            k <= (drafter.max_block_size or k),
            f"--block-size is {k}, but this drafter drafts at most {drafter.max_block_size}",
        )
        return Policy(rules, relaxation, k)
