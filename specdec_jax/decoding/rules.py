"""A checkpoint's generation rules, applied at every position of a block."""

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

_GROWTH = 2  # output tokens that are allowed for each source token


@flax.struct.dataclass
class Rules:
    """The lengths are traced, so changing them compiles nothing. Changing another field does."""

    max_new_tokens: int
    min_new_tokens: int = 0
    longest_output: int = 0  # a long source raises its cap above max_new_tokens, as far as this
    start_token: int = flax.struct.field(pytree_node=False, default=0)
    end_tokens: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    forced_first: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    forced_last: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    suppressed: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    suppressed_first: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    no_repeat_ngram_size: int = flax.struct.field(pytree_node=False, default=0)
    repetition_penalty: float = flax.struct.field(pytree_node=False, default=1.0)

    def cap(self, source_length: int) -> int:
        """The most output tokens for a source of this length."""
        return max(self.max_new_tokens, min(_GROWTH * source_length, self.longest_output))

    def caps(self, source_lengths: Array) -> Array:
        """`cap`, for each row of a batch."""
        grown = jnp.minimum(_GROWTH * source_lengths, self.longest_output)
        return jnp.maximum(self.max_new_tokens, grown)


def among(tokens: Array, ids: tuple[int, ...]) -> Array:
    return jnp.isin(tokens, np.array(ids, np.int32))


def apply_rules(rules: Rules, logits: Array, tokens: Array, cursor: Array, caps: Array) -> Array:
    """Turns `logits[B, T, V]` into the scores that greedy decoding ranks, in transformers' order.

    `tokens[B, slots]` holds the drafts after the cursor. Position t of the block follows
    `tokens[: cursor + t + 1]`, so each rule sees the drafts before that position and no others.
    """
    batch, length, vocab_size = logits.shape
    written = (cursor[:, None] + jnp.arange(length))[:, :, None]  # [B, T, 1] output tokens so far
    seen = jnp.arange(tokens.shape[1]) <= written  # [B, T, slots]
    vocab = np.arange(vocab_size)
    rows, places = jnp.arange(batch)[:, None, None], jnp.arange(length)[:, None]

    # Scores change only element by element, so a sharded vocabulary is never gathered.
    def marked(chosen: Array) -> Array:
        """`[B, T, V]`: whether each token is in a slot that `chosen[B, T, slots]` marks."""
        ids = jnp.where(chosen, tokens[:, None], vocab_size)
        return jnp.zeros(logits.shape, bool).at[rows, places, ids].set(True, mode="drop")

    def ban(scores: Array, when: Array | bool, ids: tuple[int, ...]) -> Array:
        return jnp.where(when & np.isin(vocab, ids), -jnp.inf, scores) if ids else scores

    def force(scores: Array, when: Array, ids: tuple[int, ...]) -> Array:
        forced = jnp.where(np.isin(vocab, ids), 0, -jnp.inf)
        return jnp.where(when, forced, scores) if ids else scores

    scores = logits
    if (penalty := rules.repetition_penalty) != 1:
        lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
        scores = jnp.where(marked(seen), lowered, scores)
    if size := rules.no_repeat_ngram_size:
        repeats = marked(seen & _follows_suffix(tokens, written, size - 1))
        scores = jnp.where(repeats, -jnp.inf, scores)
    scores = ban(scores, written < rules.min_new_tokens, rules.end_tokens)
    scores = force(scores, written == 0, rules.forced_first)
    scores = force(scores, written == caps[:, None, None] - 1, rules.forced_last)
    scores = ban(scores, True, rules.suppressed)
    return ban(scores, written == (1 if rules.forced_first else 0), rules.suppressed_first)


def _follows_suffix(tokens: Array, last: Array, size: int) -> Array:
    """`[B, T, slots]`: whether the `size` tokens before a slot equal those that end at `last`."""
    follows = jnp.arange(tokens.shape[1]) >= size
    for back in range(min(size, tokens.shape[1])):
        token = jnp.take_along_axis(tokens[:, None], (last - back).clip(0), axis=2, mode="clip")
        follows &= jnp.roll(tokens, back + 1, axis=1)[:, None] == token
    return follows
