"""A smaller model with the same vocabulary, which drafts by decoding a few tokens ahead."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.parts import share_of_a_step
from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.network import Cache, Network
from specdec_jax.models.protocol import Source

# When all drafts pass, it has read neither the last of them nor the verifier's own token.
_READ_AT_ONCE = 2


@flax.struct.dataclass
class AssistantState:
    cache: Cache
    read: Array  # [B]: the tokens that are in the cache, the start token included


class _Chain(NamedTuple):
    turn: Array
    state: AssistantState
    drafts: Array  # [B, k]
    length: Array  # [B]: of the drafts so far
    probability: Array  # [B]: that they all pass; 0 once a row has stopped


@flax.struct.dataclass
class Assistant:
    model: Network
    block_size = 7
    max_block_size = None

    def costs(self, verifier: Network) -> tuple[float, float]:
        share = share_of_a_step([self.model.decoder.layers, self.model.output_matrix], verifier)
        return 0, share / 2 if self.model.embedding.scale is not None else share

    def start(self, verifier: Any, source: Source, memory: Array, slots: int) -> AssistantState:
        cache = self.model.new_cache(self.model.encode(source), source.lengths, slots)
        return AssistantState(cache, jnp.zeros_like(source.lengths))

    def draft(
        self, verifier: Any, state: AssistantState, progress: Progress, k: int
    ) -> tuple[Array, AssistantState]:
        return self.draft_likely(verifier, state, progress, k, min_probability=0)

    def draft_likely(
        self,
        verifier: Any,
        state: AssistantState,
        progress: Progress,
        k: int,
        min_probability: float,
    ) -> tuple[Array, AssistantState]:
        """In each turn a row reads what it has not read yet, and drafts if that was all.

        The draft that makes a chain unlikely is still offered, since most of its cost is paid.
        """
        cursor = progress.cursor[:, None]

        def turn(chain: _Chain) -> _Chain:
            read, places = chain.state.read, chain.state.read[:, None] + jnp.arange(_READ_AT_ONCE)
            accepted = jnp.take_along_axis(progress.tokens, places, axis=1, mode="clip")
            drafted = jnp.take_along_axis(
                chain.drafts, (places - cursor - 1).clip(0), 1, mode="clip"
            )
            unread = progress.cursor + 1 + chain.length - read
            live = jnp.where(chain.probability > 0, unread.clip(max=_READ_AT_ONCE), 0)
            tokens = jnp.where(places <= cursor, accepted, drafted).clip(0)
            scored, cache = self.model.decode(chain.state.cache, tokens, Span(read, live))
            assert scored.head_input is not None
            last = jnp.take_along_axis(
                scored.head_input, (live - 1).clip(0)[:, None, None], 1, mode="clip"
            )
            drafting = (live > 0) & (live == unread)
            logits = self.model.logits(last, drafting.astype(jnp.int32))
            probability = chain.probability
            if min_probability:
                probability = jnp.where(
                    drafting, probability * jax.nn.softmax(logits).max(axis=(1, 2)), probability
                )
                probability = jnp.where(probability >= min_probability, probability, 0)
            here = drafting[:, None] & (jnp.arange(k) == chain.length[:, None])
            drafts = jnp.where(here, self.model.kernels.argmax(logits), chain.drafts)
            state = AssistantState(cache, read + live)
            return _Chain(chain.turn + 1, state, drafts, chain.length + drafting, probability)

        drafts, probability = (
            jnp.full((len(cursor), k), NO_GUESS, jnp.int32),
            1 - progress.done.astype("float32"),
        )
        chain = _Chain(jnp.int32(0), state, drafts, jnp.zeros_like(state.read), probability)
        if min_probability:
            chain = jax.lax.while_loop(lambda c: (c.turn < k) & c.probability.any(), turn, chain)
        else:
            chain = jax.lax.fori_loop(0, k, lambda _, chain: turn(chain), chain)
        return chain.drafts, chain.state

    def observe(
        self, state: AssistantState, states: Array, before: Progress, after: Progress
    ) -> AssistantState:
        """It forgets the drafts that failed. Those before the new cursor passed."""
        return AssistantState(state.cache, jnp.minimum(state.read, after.cursor))
