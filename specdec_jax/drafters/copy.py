"""The drafter that needs no training: it bets that the output goes on as the source does."""

import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.models.protocol import Source, Verifier

_LONGEST_MATCH = 8


def copyable(verifier: Verifier, source: Source) -> Array:
    """The source's tokens as drafts, with NO_GUESS for padding."""
    real = jnp.arange(source.ids.shape[1]) < source.lengths[:, None]
    return jnp.where(real, verifier.as_output(source.ids), NO_GUESS)


def match_lengths(source: Array, recent: Array) -> Array:
    """`[B, T, S]`: the longest suffix of `recent[B, T, n]` that ends at each place of `source`."""
    size, longest = source.shape[1], recent.shape[2]
    padded = jnp.pad(source, ((0, 0), (longest, 0)), constant_values=NO_GUESS)[:, None]
    matching = jnp.ones((*recent.shape[:2], size), bool)
    length = jnp.zeros(matching.shape, jnp.int32)
    for back in range(longest):
        token = recent[:, :, -1 - back, None]
        matching &= (padded[:, :, longest - back :][:, :, :size] == token) & (token != NO_GUESS)
        length += matching
    return length


@flax.struct.dataclass
class CopyState:
    source: Array  # [B, S], padded with NO_GUESS
    place: Array  # [B]: where in the source the output's last token was found, or -1
    found: Array  # [B]: whether it was found; if not, `place` is that of an earlier token


@flax.struct.dataclass
class CopyDrafter:
    """Finds the longest suffix of the output in the source, and drafts what follows it there.

    Of equally long matches it takes the first after the previous one, since copying mostly
    moves forward. With the source `a b c a b d` and the output `c a b`, it drafts `d`.
    """

    block_size = 7
    max_block_size = None

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> CopyState:
        nowhere = jnp.full_like(source.lengths, -1)
        return CopyState(copyable(verifier, source), nowhere, nowhere >= 0)

    def draft(self, verifier: Verifier, state: CopyState, progress: Progress, k: int) -> Array:
        places = state.place[:, None] + 1 + jnp.arange(k)
        following = jnp.take_along_axis(state.source, places, 1, mode="fill", fill_value=NO_GUESS)
        return jnp.where(state.found[:, None], following, NO_GUESS)

    def observe(
        self, state: CopyState, states: Array, before: Progress, after: Progress
    ) -> CopyState:
        size = state.source.shape[1]
        places = after.cursor[:, None] + jnp.arange(1 - _LONGEST_MATCH, 1)
        recent = jnp.take_along_axis(after.tokens, places.clip(0), axis=1)
        length = match_lengths(state.source, jnp.where(places > 0, recent, NO_GUESS)[:, None])[:, 0]
        ahead = (jnp.arange(size) - state.place[:, None] - 1) % size
        best = jnp.argmax(length * size - ahead, axis=1).astype(jnp.int32)
        found = length.max(axis=1) > 0
        return CopyState(state.source, jnp.where(found, best, state.place), found)
