"""Calls any verifier: its optional methods where it has them, and a general default otherwise."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.errors import require
from specdec_jax.functional.block import gather_along, write_at
from specdec_jax.kernels import ranking
from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Kernels, Normalization, Span
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.protocol import DecoderOutput, OptimizedVerifier, Source, Verifier
from specdec_jax.models.transformer import EncoderDecoder

Apply = Callable[[Any, Source, Array], Array]


def product_kernels(verifier: Verifier) -> Kernels:
    """Returns the kernels with which the verifier's own layers multiply."""
    return verifier.kernels if isinstance(verifier, EncoderDecoder) else kernels_of(verifier)


def kernels_of(verifier: Verifier) -> Kernels:
    """Returns the kernels that the loop may use for this verifier's cache and scores."""
    return verifier.kernels if isinstance(verifier, OptimizedVerifier) else XlaKernels()


def verifies_trees(verifier: Verifier) -> bool:
    return hasattr(verifier, "keep_path")


def run_decoder(
    verifier: Verifier, cache: Any, tokens: Array, span: Span
) -> tuple[DecoderOutput, Any]:
    """Runs one decoder pass. A verifier that gives only logits gets hidden states of width 0."""
    output, cache = verifier.decode(cache, tokens, span)
    if not isinstance(output, DecoderOutput):
        output = DecoderOutput(output, jnp.zeros((*tokens.shape, 0), jnp.float32))
    expected = (*tokens.shape, verifier.vocab_size)
    require(
        output.logits.shape == expected,
        f"the verifier must give logits of shape [batch, tokens, vocab_size] = {expected}, "
        f"and gave {output.logits.shape}",
    )
    return dataclasses.replace(output, logits=output.logits.astype(jnp.float32)), cache


def top_tokens(
    verifier: Verifier,
    output: DecoderOutput,
    limits: Limits,
    live: Array,
    count: int,
    normalize: Normalization = "never",
) -> tuple[Array, Array]:
    """Returns the scores and ids, each `[B, T, count]`, of the best tokens under the limits."""
    if isinstance(verifier, OptimizedVerifier):
        assert output.head_input is not None
        return verifier.top_tokens(output.head_input, limits, live, count, normalize)
    return ranking.top_tokens(output.logits, limits, count, normalize)


def log_probabilities(
    verifier: Verifier, output: DecoderOutput, tokens: Array, live: Array
) -> Array:
    """Returns the model's own log-probability of `tokens[B, T, n]`, and 0 past `live[B]`."""
    if isinstance(verifier, OptimizedVerifier):
        assert output.head_input is not None
        values = verifier.log_probabilities(output.head_input, tokens, live)
    else:
        values = ranking.log_probabilities(output.logits, tokens)
    return jnp.where(jnp.arange(tokens.shape[1])[:, None] < live[:, None, None], values, 0)


@flax.struct.dataclass
class UncachedVerifier:
    """A verifier whose "cache" is the source and the tokens, so each step runs the whole model."""

    params: Any
    apply: Apply = flax.struct.field(pytree_node=False)
    vocab_size: int = flax.struct.field(pytree_node=False)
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


def from_logits(apply: Apply, params: Any, vocab_size: int) -> UncachedVerifier:
    """Makes a verifier from a model's forward pass. It has no KV cache, so each step runs it all.

    Args:
        apply: `apply(params, source, tokens[B, T])` returns the logits `[B, T, vocab_size]` of
            the token after each of `tokens`, which begin with the start token. It must be causal.
        params: Any pytree of weights. It stays available as the verifier's `params`.
        vocab_size: The size of the logits' last axis.
    """
    return UncachedVerifier(params, apply, vocab_size)
