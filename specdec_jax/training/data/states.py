"""Computes the verifier's hidden states for a batch that has only ids, in one pass."""

import dataclasses

import jax
import jax.numpy as jnp

from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.batch import NO_TOKEN, Batch
from specdec_jax.models.transformer import EncoderDecoder


@jax.jit
def with_states(verifier: EncoderDecoder, batch: Batch) -> Batch:
    """Returns the batch with the states that distilling would have stored."""
    memory, start = verifier.encode(batch.source), batch.shape.start_token
    tokens = jnp.pad(batch.output[:, :-1].clip(0), ((0, 0), (1, 0)), constant_values=start)
    span = Span.leading((batch.output != NO_TOKEN).sum(axis=1, dtype=jnp.int32))
    output, _ = verifier.decode(verifier.new_cache(memory, batch.source.lengths, 0), tokens, span)
    # The state at position i chose output token i, and the last token before a block is cursor - 1.
    positions = (batch.cursor - 1).clip(0)[:, :, None]
    states = jnp.take_along_axis(output.hidden_states, positions, axis=1, mode="clip")
    shape = dataclasses.replace(batch.shape, width=memory.shape[2])
    return dataclasses.replace(batch, memory=unit_rms(memory), states=states, shape=shape)
