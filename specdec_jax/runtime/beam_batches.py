"""Beam search, a batch at a time. Its rows move in step, so they cannot be refilled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

from specdec_jax.decoding.beam import beam_search
from specdec_jax.drafters.protocol import Progress, is_watching
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.runtime.batching import Request, by_bucket, output_slots, pad_sources
from specdec_jax.runtime.search import Decoded, Finished, Pace, Search
from specdec_jax.sharding import own_rows


class BeamBatches(Search):
    def decode(
        self, requests: Sequence[Request], pace: Pace, drain: bool = True
    ) -> Iterator[Finished]:
        layout = self._engine.layout
        for bucket, (own, most) in by_bucket(requests).items():
            size = self._rows(pace, bucket, self._policy.beam.size) * len(layout.share.shards)
            for first in range(0, most, size):
                batch = own[first : first + size]
                source = pad_sources([request.source for request in batch], size, bucket)
                found = jax.tree.map(own_rows, self._search(layout.spread(source)))
                yield [(request.number, _row_of(found, row)) for row, request in enumerate(batch)]

    def compile(self, buckets: Iterable[int], pace: Pace) -> Any:
        kept = None
        for bucket in sorted(buckets):
            source = pad_sources([], self._rows(pace, bucket, self._policy.beam.size), bucket)
            kept = self._search(self._engine.layout.spread_shapes(source))
        return kept

    def cache_sizes(self, bucket: int, pace: Pace) -> tuple[int, int, int]:
        size = self._policy.beam.size
        return self._rows(pace, bucket, size) * size, bucket, output_slots(self._rules, bucket)

    def _search(self, source: Source) -> Any:
        slots = output_slots(self._rules, source.ids.shape[1])
        watched = is_watching(self._engine.drafter)
        return self._engine.call(
            best_beam, (source,), (self._policy,), slots=slots, watched=watched
        )


def _row_of(found: Any, row: int) -> Decoded:
    tokens, length, steps, seen = jax.tree.map(lambda part: part[row], found)
    return Decoded(tokens[1 : length + 1].tolist(), int(steps), seen=seen)


def best_beam(
    verifier: EncoderDecoder, drafter: Any, source: Source, policy: Any, slots: int, watched: bool
) -> tuple[Array, Array, Array, Any]:
    """A watching drafter is shown the best output, as one block."""
    memory, seen = verifier.encode(source), None
    found = beam_search(verifier, memory, source.lengths, policy.rules, policy.beam, slots)
    if watched:  # the best hypothesis is known only at the end, so its states take one more pass
        tokens, lengths, cache = *found[:2], verifier.new_cache(memory, source.lengths, 0)
        states = verifier.score(cache, tokens, Span.leading(lengths))[0].states
        before, after = (Progress(tokens, n, n == lengths) for n in (0 * lengths, lengths))
        seen = drafter.observe(
            drafter.start(verifier, source, memory, slots + 1), states, before, after
        )
    return *found, seen
