"""Beam search and scoring, a batch at a time. Their rows move in step, so none is refilled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.protocol import Progress, is_watching
from specdec_jax.functional.beam import Hypotheses, beam_search
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.prefill import Arrivals
from specdec_jax.functional.target import read_target
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.runtime.batching import Buckets, Request, arrivals_of, by_bucket, output_slots
from specdec_jax.runtime.search import Decoded, Finished, Pace, Search
from specdec_jax.sharding import own_rows

Found = tuple[Hypotheses, Array, Any]  # with each row's steps, and a watching drafter's state
_SCORED_TOKENS = 2048  # on a data shard at once, since each has a score for every token


class Batches(Search):
    def decode(
        self, requests: Sequence[Request], pace: Pace, drain: bool = True
    ) -> Iterator[Finished]:
        layout = self._engine.layout
        for buckets, (own, most) in by_bucket(requests).items():
            size = self._shard_rows(buckets, pace) * len(layout.share.shards)
            for first in range(0, most, size):
                batch = dict(enumerate(own[first : first + size]))
                found = self._search(layout.spread(arrivals_of(batch, size, buckets)))
                found = jax.tree.map(own_rows, found)
                yield [(request.number, _row_of(found, row)) for row, request in batch.items()]

    def compile(self, buckets: Iterable[Buckets], pace: Pace) -> Any:
        kept = None
        for sizes in sorted(buckets):
            arrivals = arrivals_of({}, self._shard_rows(sizes, pace), sizes)
            kept = self._search(self._engine.layout.spread_shapes(arrivals))
        return kept

    def cache_sizes(self, bucket: int, pace: Pace) -> tuple[int, int, int]:
        rows = self._shard_rows(Buckets(bucket), pace) * self._policy.beam.size
        return rows, bucket, output_slots(self._rules, bucket)

    def _shard_rows(self, buckets: Buckets, pace: Pace) -> int:
        if self._policy.scoring:
            return min(self._rows(pace, buckets.source), max(_SCORED_TOKENS // buckets.target, 1))
        return self._rows(pace, buckets.source, self._policy.beam.size)

    def _search(self, arrivals: Arrivals) -> Any:
        rows, shared = (arrivals,), (self._policy,)
        if self._policy.scoring:
            return self._engine.call(scored_targets, rows, shared)
        slots = output_slots(self._rules, arrivals.source.ids.shape[1])
        return self._engine.call(best_beams, rows, shared, slots=slots)


def _row_of(found: Found, row: int) -> Decoded:
    hypotheses, steps, seen = jax.tree.map(lambda part: part[row], found)

    def output(rank: int, *others: Decoded) -> Decoded:
        length, logprobs = hypotheses.lengths[rank], hypotheses.logprobs
        own = None if logprobs is None else logprobs[rank, :length].tolist()
        return Decoded(
            hypotheses.tokens[rank, 1 : length + 1].tolist(), int(steps), None, seen, own, others
        )

    return output(0, *map(output, np.flatnonzero(np.isfinite(hypotheses.scores))[1:]))


def best_beams(
    verifier: EncoderDecoder, drafter: Any, arrivals: Arrivals, policy: Any, slots: int
) -> Found:
    """A watching drafter is shown the best output, as one block."""
    source, seen = arrivals.source, None
    memory = verifier.encode(source)
    cache, settings = verifier.new_cache(memory, source.lengths, slots), (policy.rules, policy.beam)
    best, steps = beam_search(verifier, cache, arrivals.target, *settings, slots, policy.logprobs)
    if is_watching(drafter):  # the best is known only at the end, so its states take one more pass
        tokens, lengths = best.tokens[:, 0], best.lengths[:, 0]
        cache = verifier.new_cache(memory, source.lengths, 0)
        states = verifier.score(cache, tokens, Span.leading(lengths))[0].states
        before, after = (Progress(tokens, n, n == lengths) for n in (0 * lengths, lengths))
        seen = drafter.start(verifier, source, memory, slots + 1)
        seen = drafter.observe(seen, states, before, after)
    return best, steps, seen


def scored_targets(
    verifier: EncoderDecoder, drafter: Any, arrivals: Arrivals, policy: Policy
) -> Found:
    source, target = arrivals.source, arrivals.target
    cache = verifier.new_cache(verifier.encode(source), source.lengths, 0)
    tokens, logprobs, *_ = read_target(
        verifier, cache, target, policy.rules.start_token, target.ids.shape[1]
    )
    parts = tokens, target.lengths, jnp.zeros(len(tokens)), logprobs
    return Hypotheses(*(part[:, None] for part in parts)), jnp.ones_like(target.lengths), None
