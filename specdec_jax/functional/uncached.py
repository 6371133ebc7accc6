"""Makes a verifier from a model that has only a forward pass, and no KV cache."""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.block import gather_along, write_at
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source

Apply = Callable[[Any, Source, Array], Array]


@flax.struct.dataclass
class UncachedVerifier:
    """A verifier whose "cache" is the source and the tokens, so each step runs the whole model."""

    params: Any
    apply: Apply = flax.struct.field(pytree_node=False)
    vocab_size: int = flax.struct.field(pytree_node=False)
    max_positions: int | None = flax.struct.field(pytree_node=False, default=None)
    drops_overflow = True

    def encode(self, source: Source) -> Source:
        return source

    def new_cache(self, memory: Source, source_lengths: Array, slots: int) -> tuple[Source, Array]:
        return memory, jnp.zeros((len(source_lengths), slots), jnp.int32)

    def decode(
        self, cache: tuple[Source, Array], tokens: Array, span: Span
    ) -> tuple[Array, tuple[Source, Array]]:
        source, earlier = cache
        all_tokens = write_at(earlier, tokens, span.start)
        logits = self.apply(self.params, source, all_tokens)
        return gather_along(logits, span.positions(tokens.shape[1])), (source, all_tokens)


def from_logits(
    apply: Apply, params: Any, vocab_size: int, max_positions: int | None = None
) -> UncachedVerifier:
    """Makes a verifier from a model's forward pass. It has no KV cache, so each step runs it all.

    Args:
        apply: `apply(params, source, tokens[B, T])` returns the logits `[B, T, vocab_size]` of
            the token after each of `tokens`, which begin with the start token. It must be causal.
        params: Any pytree of weights. It stays available as the verifier's `params`.
        vocab_size: The size of the logits' last axis.
        max_positions: The most tokens that a source or an output may have, if there is a limit.
    """
    return UncachedVerifier(params, apply, vocab_size, max_positions)
