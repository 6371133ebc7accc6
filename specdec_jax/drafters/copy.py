"""The drafter that needs no training: it bets that the output goes on as the source does."""

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.lattice import highest
from specdec_jax.drafters.protocol import NO_GUESS, Progress, Tree
from specdec_jax.models.protocol import Source, Verifier

_LONGEST_MATCH = 8
_BRANCHES, _DEEPEST = 4, 16  # of a tree
# The chance that the next token differs from the source's, by the length of the match, in an output
# that has copied nothing else.
_MISSES = np.array([1, 0.9, 0.55, 0.4, 0.3, 0.25, 0.2, 0.15, 0.12], np.float32)


def copyable(verifier: Verifier, source: Source) -> Array:
    """The source's tokens as drafts, with NO_GUESS for padding."""
    real = jnp.arange(source.ids.shape[1]) < source.lengths[:, None]
    as_output = getattr(verifier, "as_output", None)  # Only a model with two vocabularies needs it.
    return jnp.where(real, as_output(source.ids) if as_output else source.ids, NO_GUESS)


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
    ranks: Array  # [B, S]: how well each place matches the output's end
    length: Array  # [B]: of the best match; 0 if the output's last token is not in the source
    place: Array  # [B]: where the latest match ended, or -1
    copied: Array  # [B]: the output tokens that went on from a match


@flax.struct.dataclass
class CopyDrafter:
    """Finds the longest suffix of the output in the source, and drafts what follows it there.

    Of equally long matches it takes the first after the previous one, since copying mostly
    moves forward. With the source `a b c a b d` and the output `c a b`, it drafts `d`.
    """

    block_size: int = flax.struct.field(pytree_node=False, default=7)
    max_block_size = None

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> CopyState:
        tokens, zeros = copyable(verifier, source), jnp.zeros_like(source.lengths)
        return CopyState(tokens, _ranks(jnp.zeros_like(tokens), zeros - 1), zeros, zeros - 1, zeros)

    def draft(self, verifier: Verifier, state: CopyState, progress: Progress, k: int) -> Array:
        following = _following(state.source, state.place[:, None] + 1 + jnp.arange(k))
        return jnp.where(state.length[:, None] > 0, following, NO_GUESS)

    def draft_likely(
        self, verifier: Verifier, state: CopyState, progress: Progress, k: int, least: float
    ) -> Array:
        """A match is likelier to go on the longer it is, and the more the output has copied."""
        lengths = (state.length[:, None] + jnp.arange(k)).clip(max=_LONGEST_MATCH)
        share = (state.copied + 1) / (progress.cursor + 2)
        chances = 1 - jnp.asarray(_MISSES)[lengths] * (1 - 0.8 * share[:, None])
        drafts = self.draft(verifier, state, progress, k)
        return jnp.where(jnp.cumprod(chances, axis=1) >= least, drafts, NO_GUESS)

    def draft_tree(
        self, verifier: Verifier, state: CopyState, progress: Progress, size: int
    ) -> Tree:
        """A branch for each of the best matches, each about half as long as the one before.

        After them come the places just past the latest match, where an edit may rejoin the source.
        """
        lengths, left = list[int](), size
        while left:
            lengths.append(min(_DEEPEST, left if len(lengths) >= _BRANCHES - 1 else -(-left // 2)))
            left -= lengths[-1]
        branch, offset = np.array([(b, i) for b, n in enumerate(lengths) for i in range(n)]).T
        ends = highest(state.ranks, len(lengths))
        tokens = _following(state.source, ends[:, branch] + 1 + offset)
        parents = jnp.broadcast_to(np.where(offset, np.arange(size), 0), tokens.shape)
        return Tree(tokens, parents, max(lengths))

    def observe(
        self, state: CopyState, states: Array, before: Progress, after: Progress
    ) -> CopyState:
        places = after.cursor[:, None] + jnp.arange(1 - _LONGEST_MATCH, 1)
        recent = jnp.take_along_axis(after.tokens, places.clip(0), axis=1)
        lengths = match_lengths(state.source, jnp.where(places > 0, recent, NO_GUESS)[:, None])[
            :, 0
        ]
        ranks, length = _ranks(lengths, state.place), lengths.max(axis=1)
        place = jnp.where(length > 0, jnp.argmax(ranks, axis=1).astype(jnp.int32), state.place)
        # All of a step's tokens but the last were drafts that passed.
        copied = (after.cursor - before.cursor - 1).clip(0) + (length > 1)
        return CopyState(state.source, ranks, length, place, state.copied + copied)


def _ranks(lengths: Array, place: Array) -> Array:
    size = lengths.shape[1]
    return lengths * size - (jnp.arange(size, dtype=jnp.int32) - place[:, None] - 1) % size


def _following(source: Array, places: Array) -> Array:
    return jnp.take_along_axis(source, places, 1, mode="fill", fill_value=NO_GUESS)
