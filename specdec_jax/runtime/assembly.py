"""From a row of text to the requests that decode it, and from their outputs to its result.

A row is one request, or one for each of its sentences and each of its samples.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np

from specdec_jax.errors import require
from specdec_jax.files.examples import is_blank
from specdec_jax.files.rows import Row, place_of
from specdec_jax.functional.loop import History
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.sampling import row_seed
from specdec_jax.options.decoding import MAX_NEW_TOKENS, DecodeOptions
from specdec_jax.result import Result
from specdec_jax.runtime.batching import Request
from specdec_jax.runtime.pretrained import Pretrained, sources_in
from specdec_jax.runtime.search import Decoded
from specdec_jax.text.sentences import joined
from specdec_jax.text.tokenizer import Encoded

SeedOf = Callable[[int, Sequence[int]], int]  # gives a row's seed, from its number and its source


@dataclasses.dataclass
class Pending:
    """A row whose outputs are awaited."""

    texts: list[str]  # its sentences, or itself
    gaps: list[str]
    sources: list[Encoded]
    requests: list[Request]  # each numbered by the row, the sentence and the sample
    outputs: dict[tuple[int, int], Decoded] = dataclasses.field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return len(self.outputs) == len(self.requests)


class Assembler:
    def __init__(self, model: Pretrained, options: DecodeOptions, policy: Policy):
        self._model, self._options, self._policy = model, options, policy
        self._encode, self._frame = model.encoder(options), model.target_frame(policy.rules)
        self.samples = options.num_return_sequences if options.samples else 1

    def pending(self, number: int, text: str, seed_of: SeedOf = row_seed) -> Pending:
        texts, gaps = ([], [""]) if is_blank(text) else sources_in(text, self._options)
        sources, requests = list(map(self._encode, texts)), []
        for (index, source), sample in itertools.product(enumerate(sources), range(self.samples)):
            seed = seed_of(number, [*source.ids, -sample] if sample else source.ids)
            target = self.target(text, len(source.ids)) if index == 0 else []
            requests.append(Request((number, index, sample), source.ids, seed, target))
        return Pending(texts, gaps, sources, requests)

    def target(self, text: str, source_length: int = 0) -> list[int]:
        """The ids that the row's output starts with or, when it is scored, all of them."""
        own = text.target if isinstance(text, Row) else None
        given = self._options.target_prefix if own is None else own
        tokenizer, (before, after) = self._model.tokenizer, self._frame
        if self._policy.scoring:
            limit, frame = self._model.config.max_positions or MAX_NEW_TOKENS, (before, after)
        elif given and not is_blank(given):
            limit, frame = self._policy.rules.cap(source_length) - 1, (before, [])
        else:
            return []
        target = tokenizer.encode_target((given or "").strip(), limit, frame)
        advice = "" if self._policy.scoring else "; raise --max-new-tokens, which counts it"
        require(
            not target.truncated, f"the target of {place_of(text)} is over {limit} tokens{advice}"
        )
        require(
            0 <= max(target.ids, default=-1) < self._model.config.vocab_size,
            f"the target of {place_of(text)} is empty, or has a token that the model lacks",
        )
        return target.ids

    def result(self, row: Pending) -> tuple[Result, History | None]:
        """Also gives the steps of its first output, if they were recorded."""
        if not row.texts:
            empty = self._joined(row, [])
            return self._with_alternatives([empty] * self._options.num_return_sequences), None
        # For each sentence, its samples or its beams.
        each = [
            [row.outputs[index, n] for n in range(self.samples)] for index in range(len(row.texts))
        ]
        ranked = list(zip(*([*own, *own[0].others] for own in each), strict=False))
        steps = [output.history for output in ranked[0] if output.history]
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *steps) if steps else None
        return self._with_alternatives([self._joined(row, outputs) for outputs in ranked]), history

    def shown(self, ids: list[int]) -> list[int]:
        """The ids that make the text."""
        ended = ids and ids[-1] in self._policy.rules.end_tokens
        return ids[:-1] if ended and self._options.keep_special_tokens else ids

    def finish_reason(self, ids: list[int], source: Encoded) -> Literal["eos", "length"]:
        """An end token that was forced at the cap counts as `length`."""
        rules = self._policy.rules
        forced = rules.forced_last and len(ids) == rules.cap(len(source.ids))
        ended = ids and ids[-1] in rules.end_tokens and not forced
        return "eos" if ended or self._policy.scoring else "length"

    def _joined(self, row: Pending, outputs: Sequence[Decoded]) -> Result:
        options, decode = self._options, self._model.tokenizer.decode
        texts = [
            decode(self.shown(output.ids), options.prefix + text, options.keep_special_tokens)
            for output, text in zip(outputs, row.texts, strict=True)
        ]
        reasons = {self.finish_reason(o.ids, s) for o, s in zip(outputs, row.sources, strict=True)}
        logprobs = [value for output in outputs for value in output.logprobs or ()]
        return Result(
            text=joined([text.strip() for text in texts] if options.split else texts, row.gaps),
            ids=[token for output in outputs for token in output.ids],
            steps=sum(output.steps for output in outputs),
            finish_reason="length" if "length" in reasons else "eos" if reasons else "empty",
            truncated=any(source.truncated for source in row.sources),
            logprobs=logprobs if self._policy.logprobs else None,
            score=float(sum(logprobs)) if self._policy.logprobs else None,
        )

    def _with_alternatives(self, results: list[Result]) -> Result:
        several = self._options.num_return_sequences > 1
        return dataclasses.replace(results[0], alternatives=results) if several else results[0]
