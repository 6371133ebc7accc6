"""A smaller verifier with the same vocabulary, which drafts by decoding a few tokens ahead."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.parts import cost_of_weights
from specdec_jax.drafters.protocol import NO_GUESS, Drafter, Progress
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.models.verifiers import (
    is_verifier,
    kernels_of,
    logits_at,
    run_decoder,
    weights_in_a_step,
)

# After a step in which all drafts passed, two tokens are missing from the small model's cache: the
# last draft, and the verifier's own token. So each of its passes can read two tokens.
_READ_AT_ONCE = 2


@flax.struct.dataclass
class AssistantState:
    cache: Any
    read: Array  # [B]: the tokens that are in the cache, the start token included


class _Chain(NamedTuple):
    """What the drafting loop carries from one pass of the small model to the next."""

    turn: Array  # The number of passes so far.
    state: AssistantState
    drafts: Array  # [B, k]
    length: Array  # [B]: the number of drafts so far
    probability: Array  # [B]: the probability that they all pass, or 0 once drafting has stopped


@flax.struct.dataclass
class Assistant:
    """A `Drafter` that decodes greedily with its own encoder and KV cache."""

    model: Verifier
    block_size = 7
    max_block_size = None

    def costs(self, verifier: Verifier) -> tuple[float, float]:
        """Returns its arithmetic for a block and for each draft, over a verifier position's."""
        cost = cost_of_weights(weights_in_a_step(self.model), verifier)
        is_int8 = any(
            getattr(leaf, "dtype", None) == jnp.int8 for leaf in jax.tree.leaves(self.model)
        )
        return 0, (cost / 2 if is_int8 else cost)

    def start(self, verifier: Any, source: Source, memory: Array, slots: int) -> AssistantState:
        if positions := getattr(self.model, "max_positions", None):  # It drafts from what fits.
            source = Source(source.ids[:, :positions], source.lengths.clip(max=positions))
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
        """Runs up to k passes of the small model, and returns the drafts `[B, k]` and its state.

        In each pass a sequence reads the tokens that its cache lacks, and drafts a token if it has
        then caught up. The draft that takes a chain below `min_probability` is still offered, since
        most of its cost has been paid.
        """
        cursor = progress.cursor[:, None]

        def turn(chain: _Chain) -> _Chain:
            read = chain.state.read
            positions = read[:, None] + jnp.arange(_READ_AT_ONCE)
            accepted = jnp.take_along_axis(progress.tokens, positions, axis=1, mode="clip")
            draft_indices = (positions - cursor - 1).clip(0)
            drafted = jnp.take_along_axis(chain.drafts, draft_indices, axis=1, mode="clip")
            tokens = jnp.where(positions <= cursor, accepted, drafted).clip(0)
            unread = progress.cursor + 1 + chain.length - read
            live = jnp.where(chain.probability > 0, unread.clip(max=_READ_AT_ONCE), 0)
            output, cache = run_decoder(self.model, chain.state.cache, tokens, Span(read, live))

            drafting = (live > 0) & (live == unread)
            last = (live - 1).clip(0)[:, None]
            logits = logits_at(self.model, output, last, drafting.astype(jnp.int32))
            probability = chain.probability
            if min_probability:
                of_this_draft = jax.nn.softmax(logits).max(axis=(1, 2))
                probability = jnp.where(drafting, probability * of_this_draft, probability)
                probability = jnp.where(probability >= min_probability, probability, 0)
            is_next = drafting[:, None] & (jnp.arange(k) == chain.length[:, None])
            return _Chain(
                turn=chain.turn + 1,
                state=AssistantState(cache, read + live),
                drafts=jnp.where(is_next, kernels_of(self.model).argmax(logits), chain.drafts),
                length=chain.length + drafting.astype(jnp.int32),
                probability=probability,
            )

        def goes_on(chain: _Chain) -> Array:
            return (chain.turn < k) & chain.probability.any()

        chain = _Chain(
            turn=jnp.int32(0),
            state=state,
            drafts=jnp.full((len(cursor), k), NO_GUESS, jnp.int32),
            length=jnp.zeros_like(state.read),
            probability=(~progress.done).astype(jnp.float32),
        )
        if min_probability:
            chain = jax.lax.while_loop(goes_on, turn, chain)
        else:
            chain = jax.lax.fori_loop(0, k, lambda _, chain: turn(chain), chain)
        return chain.drafts, chain.state

    def observe(
        self, state: AssistantState, states: Array, before: Progress, after: Progress
    ) -> AssistantState:
        """Drops the rejected drafts from the cache. Those before the new cursor were accepted."""
        return AssistantState(state.cache, jnp.minimum(state.read, after.cursor))


def as_drafter(given: Any) -> Drafter | None:
    """Returns a drafter or None as it is, and makes a drafter of a verifier."""
    return Assistant(given) if is_verifier(given) and not hasattr(given, "draft") else given
