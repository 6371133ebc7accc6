"""A checkpoint's generation rules, applied at every position of a block.

Shapes: B sequences in the batch, T positions in a block, V tokens in the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.kernels.limits import NONE, Limits, is_listed

_GROWTH = 2  # A cap that grows with the source allows this many tokens for each of its own.


@flax.struct.dataclass
class Rules:
    """The bans, penalties and length limits of decoding, which follow those of transformers.

    The three lengths are traced, so changing them compiles nothing. Changing another field does.
    """

    max_new_tokens: int
    min_new_tokens: int = 0
    # A long source raises its cap above `max_new_tokens`, as far as this. 0 keeps the cap fixed.
    longest_output: int = 0
    start_token: int = flax.struct.field(pytree_node=False, default=0)
    end_tokens: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    forced_first: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    forced_last: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    suppressed: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    suppressed_first: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    bad_words: tuple[tuple[int, ...], ...] = flax.struct.field(pytree_node=False, default=())
    # These are banned only at the start of the output, and after one of the `word_boundaries`.
    bad_words_after_boundary: tuple[tuple[int, ...], ...] = flax.struct.field(
        pytree_node=False, default=()
    )
    word_boundaries: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    no_repeat_ngram_size: int = flax.struct.field(pytree_node=False, default=0)
    repetition_penalty: float = flax.struct.field(pytree_node=False, default=1.0)

    def cap(self, source_length: int) -> int:
        """Returns the most output tokens for a source of this length."""
        return max(self.max_new_tokens, min(_GROWTH * source_length, self.longest_output))

    def caps(self, source_lengths: Array) -> Array:
        """Returns the cap `[B]` of each source in a batch."""
        grown = jnp.minimum(_GROWTH * source_lengths, self.longest_output)
        return jnp.maximum(self.max_new_tokens, grown)


@flax.struct.dataclass
class Prefixes:
    """The output that precedes each position of a block, including the earlier drafts."""

    tokens: Array  # [B, T or 1, slots]: the start token, and then the output
    lengths: Array  # [B, T, 1]: the length of that output
    caps: Array  # [B]
    prefix_lengths: Array  # [B]: the tokens of the target prefix that the output was given


def among(tokens: Array, ids: tuple[int, ...]) -> Array:
    """Returns whether each of `tokens` is one of the `ids`."""
    return jnp.isin(tokens, np.array(ids, np.int32))


def apply_rules(rules: Rules, logits: Array, prefixes: Prefixes) -> Array:
    """Turns `logits[B, T, V]` into the scores that decoding ranks, in transformers' order."""
    scores = limits_of(rules, prefixes).applied(logits)
    for when, allowed in _forced(rules, prefixes):
        scores = jnp.where(
            when, jnp.where(is_listed((allowed,), scores.shape), 0, -jnp.inf), scores
        )
    return scores


def best_allowed(rules: Rules, best_under: Callable[[Limits], Array], prefixes: Prefixes) -> Array:
    """Returns the argmax `[B, T]` of `apply_rules`, without computing all the scores.

    `best_under` must return the best token at each position under the bans and the penalty.
    """
    best = best_under(limits_of(rules, prefixes))
    for when, allowed in _forced(rules, prefixes):
        # Forced tokens tie, so the lowest id wins. If none is allowed, all tokens tie and 0 wins.
        highest = allowed.max(axis=-1, keepdims=True)
        lowest = jnp.where(allowed == NONE, highest, allowed).min(axis=-1).clip(0)
        best = jnp.where(when[:, :, 0], lowest, best)
    return best


def top_allowed(
    rules: Rules,
    top_under: Callable[[Limits], tuple[Array, Array]],
    prefixes: Prefixes,
    renormalize: bool = False,
) -> tuple[Array, Array]:
    """Returns the scores and ids `[B, T, n]` of the best tokens under all the rules.

    `top_under` finds them under the bans and the penalty. Where tokens are forced, those take their
    place with a score of 0 or, with `renormalize`, with equal shares of the probability.
    """
    scores, tokens = top_under(limits_of(rules, prefixes))
    count = tokens.shape[2]
    for when, allowed in _forced(rules, prefixes):
        is_allowed = allowed != NONE
        score = -jnp.log(is_allowed.sum(axis=2, keepdims=True).astype("f4")) if renormalize else 0
        padding = (0, 0), (0, 0), (0, max(count - allowed.shape[2], 0))
        allowed = jnp.pad(allowed, padding, constant_values=NONE)[:, :, :count]
        scores = jnp.where(when, jnp.where(allowed != NONE, score, -jnp.inf), scores)
        tokens = jnp.where(when, allowed.clip(0), tokens)
    return scores, tokens


def limits_of(rules: Rules, prefixes: Prefixes) -> Limits:
    """Lists the tokens that the rules ban or penalise at each position."""
    tokens, lengths = prefixes.tokens, prefixes.lengths
    seen = jnp.arange(tokens.shape[2]) <= lengths
    banned = [
        *_listed_where(lengths < rules.min_new_tokens, rules.end_tokens),
        *_suppressed(rules, prefixes),
    ]
    if size := rules.no_repeat_ngram_size:
        banned.append(jnp.where(seen & _follows_suffix(prefixes, size - 1), tokens, NONE))
    # As in transformers, an end token by itself is never a bad word.
    words = [word for word in rules.bad_words if len(word) > 1 or word[0] not in rules.end_tokens]
    if words:
        banned.append(_completing_tokens(words, prefixes))
    if rules.bad_words_after_boundary:
        bounded = _follows_boundary(rules, prefixes)
        banned.append(
            jnp.where(bounded, _completing_tokens(rules.bad_words_after_boundary, prefixes), NONE)
        )
    penalised = [jnp.where(seen, tokens, NONE)] if rules.repetition_penalty != 1 else []
    return Limits(tuple(banned), tuple(penalised), rules.repetition_penalty)


def _listed_where(condition: Array, ids: tuple[int, ...]) -> list[Array]:
    """Returns one list `[B, T, len(ids)]` that holds the ids where `condition[B, T, 1]` is true.

    If there are no ids, it returns no list, so that nothing is compiled for the rule.
    """
    return [jnp.where(condition, np.array(ids, np.int32), NONE)] if ids else []


def _suppressed(rules: Rules, prefixes: Prefixes) -> list[Array]:
    """Lists the tokens that are always suppressed, and those suppressed as the first choice.

    The first token that the model chooses comes after any target prefix or forced token.
    """
    lengths, given = prefixes.lengths, prefixes.prefix_lengths[:, None, None]
    first = lengths == jnp.maximum(given, 1 if rules.forced_first else 0)
    everywhere = jnp.ones(lengths.shape, bool)
    return [
        *_listed_where(everywhere, rules.suppressed),
        *_listed_where(first, rules.suppressed_first),
    ]


def _forced(rules: Rules, prefixes: Prefixes) -> Iterator[tuple[Array, Array]]:
    """Yields where tokens are forced `[B, T, 1]`, and which tokens are allowed there `[B, T, n]`.

    As in transformers, forcing overrules every ban but a token's suppression.
    """
    lengths = prefixes.lengths
    last_position = prefixes.caps[:, None, None] - 1
    for position, ids in ((0, rules.forced_first), (last_position, rules.forced_last)):
        if not ids:
            continue
        allowed = jnp.broadcast_to(np.array(ids, np.int32), (*lengths.shape[:2], len(ids)))
        for banned in _suppressed(rules, prefixes):
            is_banned = (allowed[..., None] == banned[:, :, None]).any(axis=-1)
            allowed = jnp.where(is_banned, NONE, allowed)
        yield lengths == position, allowed


def _token_before(prefixes: Prefixes, steps: int) -> Array:
    """Returns `[B, T, 1]`: the token that comes `steps` positions before each prefix's last."""
    return jnp.take_along_axis(prefixes.tokens, (prefixes.lengths - steps).clip(0), 2, mode="clip")


def _completing_tokens(words: Sequence[tuple[int, ...]], prefixes: Prefixes) -> Array:
    """Returns `[B, T, words]`: the token that would complete each word, or NONE.

    A word can be completed if the prefix ends with all of its tokens but the last.
    """
    longest = max(map(len, words))
    backwards = np.array(
        [(*word[::-1], *[NONE] * (longest - len(word))) for word in words], np.int32
    )
    # As in transformers, a word may begin with the start token.
    begun = prefixes.lengths + 2 >= np.array([len(word) for word in words])
    for steps, wanted in enumerate(backwards.T[1:]):
        begun &= (wanted == NONE) | (_token_before(prefixes, steps) == wanted)
    return jnp.where(begun, backwards[:, 0], NONE)


def _follows_boundary(rules: Rules, prefixes: Prefixes) -> Array:
    """Returns `[B, T, words]`: whether a word that ended here would have begun at a boundary."""
    lengths = np.array([len(word) for word in rules.bad_words_after_boundary], np.int32)
    before = prefixes.lengths + 1 - lengths
    tokens = jnp.take_along_axis(prefixes.tokens, before.clip(0), 2, mode="clip")
    # The table's last entry is false, and stands for all the higher ids.
    is_boundary = np.zeros(max(rules.word_boundaries, default=0) + 2, bool)
    is_boundary[list(rules.word_boundaries)] = True
    return (before == 0) | ((before > 0) & jnp.take(is_boundary, tokens, mode="clip"))


def _follows_suffix(prefixes: Prefixes, size: int) -> Array:
    """Returns `[B, T, slots]`: whether the `size` tokens before a slot equal the prefix's last."""
    slots = prefixes.tokens.shape[2]
    follows = jnp.arange(slots) >= size
    for steps in range(min(size, slots)):
        follows &= jnp.roll(prefixes.tokens, steps + 1, axis=2) == _token_before(prefixes, steps)
    return follows
