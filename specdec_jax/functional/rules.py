"""A checkpoint's generation rules, applied at every position of a block."""

from collections.abc import Callable, Iterator, Sequence

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.kernels.limits import NONE, Limits, listed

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
    bad_words: tuple[tuple[int, ...], ...] = flax.struct.field(pytree_node=False, default=())
    # These are banned only at the start of the output, and after one of the `word_boundaries`.
    bad_words_after_boundary: tuple[tuple[int, ...], ...] = flax.struct.field(
        pytree_node=False, default=()
    )
    word_boundaries: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    no_repeat_ngram_size: int = flax.struct.field(pytree_node=False, default=0)
    repetition_penalty: float = flax.struct.field(pytree_node=False, default=1.0)

    def cap(self, source_length: int) -> int:
        """The most output tokens for a source of this length."""
        return max(self.max_new_tokens, min(_GROWTH * source_length, self.longest_output))

    def caps(self, source_lengths: Array) -> Array:
        """`cap`, for each row of a batch."""
        grown = jnp.minimum(_GROWTH * source_lengths, self.longest_output)
        return jnp.maximum(self.max_new_tokens, grown)


@flax.struct.dataclass
class Prefixes:
    """For each position of a block, the output that it follows: the drafts before it included."""

    tokens: Array  # [B, T or 1, slots]: the start token, and then the output
    written: Array  # [B, T, 1]: the length of that output
    caps: Array  # [B]
    prefix_lengths: Array  # [B]: the tokens of the target prefix that the output was given


def among(tokens: Array, ids: tuple[int, ...]) -> Array:
    return jnp.isin(tokens, np.array(ids, np.int32))


def apply_rules(rules: Rules, logits: Array, prefixes: Prefixes) -> Array:
    """Turns `logits[B, T, V]` into the scores that decoding ranks, in transformers' order."""
    scores = limits_of(rules, prefixes).applied(logits)
    for when, allowed in _forced(rules, prefixes):
        scores = jnp.where(when, jnp.where(listed((allowed,), scores.shape), 0, -jnp.inf), scores)
    return scores


def best_allowed(rules: Rules, best_under: Callable[[Limits], Array], prefixes: Prefixes) -> Array:
    """The argmax of `apply_rules`, from a function that finds the best token under limits."""
    best = best_under(limits_of(rules, prefixes))
    for when, allowed in _forced(rules, prefixes):
        # These tie, so the lowest wins. If none is allowed, all tokens tie.
        lowest = jnp.where(allowed == NONE, allowed.max(-1, keepdims=True), allowed).min(-1).clip(0)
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
    tokens, written = prefixes.tokens, prefixes.written
    seen = jnp.arange(tokens.shape[2]) <= written
    banned = [
        *_when(written < rules.min_new_tokens, rules.end_tokens),
        *_suppressed(rules, prefixes),
    ]
    if size := rules.no_repeat_ngram_size:
        banned.append(jnp.where(seen & _follows_suffix(prefixes, size - 1), tokens, NONE))
    # As in transformers, an end token by itself is never a bad word.
    if words := [w for w in rules.bad_words if len(w) > 1 or w[0] not in rules.end_tokens]:
        banned.append(_completing(words, prefixes))
    if rules.bad_words_after_boundary:
        bounded = _follows_boundary(rules, prefixes)
        banned.append(
            jnp.where(bounded, _completing(rules.bad_words_after_boundary, prefixes), NONE)
        )
    penalised = [jnp.where(seen, tokens, NONE)] if rules.repetition_penalty != 1 else []
    return Limits(tuple(banned), tuple(penalised), rules.repetition_penalty)


def _when(condition: Array, ids: tuple[int, ...]) -> list[Array]:
    return [jnp.where(condition, np.array(ids, np.int32), NONE)] if ids else []


def _suppressed(rules: Rules, prefixes: Prefixes) -> list[Array]:
    """The first token that the model chooses comes after a target prefix or a forced token."""
    written, given = prefixes.written, prefixes.prefix_lengths[:, None, None]
    first = written == jnp.maximum(given, 1 if rules.forced_first else 0)
    return [*_when(written >= 0, rules.suppressed), *_when(first, rules.suppressed_first)]


def _forced(rules: Rules, prefixes: Prefixes) -> Iterator[tuple[Array, Array]]:
    """Where tokens are forced, and which. That overrules every ban but a token's suppression."""
    written = prefixes.written
    for place, ids in (
        (0, rules.forced_first),
        (prefixes.caps[:, None, None] - 1, rules.forced_last),
    ):
        for allowed in _when(written >= 0, ids):
            for banned in _suppressed(rules, prefixes):
                allowed = jnp.where(
                    (allowed[..., None] == banned[:, :, None]).any(-1), NONE, allowed
                )
            yield written == place, allowed


def _back(prefixes: Prefixes, steps: int) -> Array:
    """`[B, T, 1]`: the token that many places before the last."""
    return jnp.take_along_axis(prefixes.tokens, (prefixes.written - steps).clip(0), 2, mode="clip")


def _completing(words: Sequence[tuple[int, ...]], prefixes: Prefixes) -> Array:
    """`[B, T, words]`: the last token of each word whose other tokens end the output."""
    longest = max(map(len, words))
    backwards = np.array(
        [(*word[::-1], *[NONE] * (longest - len(word))) for word in words], np.int32
    )
    # As in transformers, a word may begin with the start token.
    begun = prefixes.written + 2 >= np.array([len(word) for word in words])
    for steps, wanted in enumerate(backwards.T[1:]):
        begun &= (wanted == NONE) | (_back(prefixes, steps) == wanted)
    return jnp.where(begun, backwards[:, 0], NONE)


def _follows_boundary(rules: Rules, prefixes: Prefixes) -> Array:
    """`[B, T, words]`: whether each word would start at a boundary, if the next token ended it."""
    lengths = np.array([len(word) for word in rules.bad_words_after_boundary], np.int32)
    before = prefixes.written + 1 - lengths
    tokens = jnp.take_along_axis(prefixes.tokens, before.clip(0), 2, mode="clip")
    # The table's last entry is false, and stands for all the higher ids.
    is_boundary = np.zeros(max(rules.word_boundaries, default=0) + 2, bool)
    is_boundary[list(rules.word_boundaries)] = True
    return (before == 0) | ((before > 0) & jnp.take(is_boundary, tokens, mode="clip"))


def _follows_suffix(prefixes: Prefixes, size: int) -> Array:
    """`[B, T, slots]`: whether the `size` tokens before a slot equal the output's last."""
    slots = prefixes.tokens.shape[2]
    follows = jnp.arange(slots) >= size
    for steps in range(min(size, slots)):
        follows &= jnp.roll(prefixes.tokens, steps + 1, axis=2) == _back(prefixes, steps)
    return follows
