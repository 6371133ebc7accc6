"""Output tokens that are given: the start of an output, or all of one that is to be scored."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.acceptance import score_of
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Scored, Source, Verifier


def log_probabilities(verifier: Verifier, logits: Array, tokens: Array) -> Array:
    """The model's own, before any rule, of `tokens[B, T]` under `logits[B, T, V]`."""
    return score_of(logits, tokens) - verifier.kernels.log_total(logits)


def read_target(
    verifier: Verifier, cache: Any, target: Source, start_token: int, slots: int
) -> tuple[Array, Array, Scored, Any]:
    """Takes the target in with one pass, as if the verifier had written it.

    Gives the `[B, 1 + slots]` tokens, their `[B, slots]` log-probabilities, the pass and the cache.
    """
    size = target.ids.shape[1]
    ids = jnp.where(jnp.arange(size) < target.lengths[:, None], target.ids, start_token)
    tokens = jnp.pad(ids, ((0, 0), (1, slots - size)), constant_values=start_token)
    scored, cache = verifier.score(cache, tokens[:, :size], Span.leading(target.lengths))
    logprobs = jnp.pad(log_probabilities(verifier, scored.logits, ids), ((0, 0), (0, slots - size)))
    return tokens, logprobs, scored, cache
