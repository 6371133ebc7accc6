"""Hands requests to the scheduler, or runs beam search, whose batches cannot be refilled."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array

from specdec_jax import hosts
from specdec_jax.decoding.beam import beam_search
from specdec_jax.decoding.policy import Policy
from specdec_jax.drafters.protocol import Progress, is_watching
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.runtime.batching import groups, output_slots, pad_sources
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.scheduler import Decoded, Request, Scheduler
from specdec_jax.sharding import own_rows


def decode(
    engine: Engine, policy: Policy, rows: int, sizes: tuple[int, ...], requests: Sequence[Request]
) -> Iterator[tuple[int, Decoded]]:
    """Each request's number and output, from the search that the policy names."""
    if policy.beam is None:
        return Scheduler(engine, policy, rows, sizes).decode(requests)
    return _by_beam(engine, policy, rows, requests)


def _by_beam(
    engine: Engine, policy: Policy, rows: int, requests: Sequence[Request]
) -> Iterator[tuple[int, Decoded]]:
    layout, sources = engine.layout, [request.source for request in requests]
    size, watched = rows * len(layout.share.shards), is_watching(engine.drafter)
    for indices, source_slots in groups(sources, size):
        slots = output_slots(policy.rules, source_slots)
        for first in range(0, int(hosts.highest(len(indices))), size):
            batch = indices[first : first + size]
            source = layout.spread(pad_sources([sources[i] for i in batch], size, source_slots))
            found = engine.call(best_beam, (source,), (policy,), slots=slots, watched=watched)
            tokens, lengths, steps, seen = jax.tree.map(own_rows, found)
            for row, index in enumerate(batch):
                ids = tokens[row, 1 : lengths[row] + 1]
                own = jax.tree.map(lambda part, row=row: part[row], seen)
                yield requests[index].number, Decoded(ids.tolist(), int(steps[row]), seen=own)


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
            drafter.start(verifier, source, memory, slots), states, before, after
        )
    return *found, seen
