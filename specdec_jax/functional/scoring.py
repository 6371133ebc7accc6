"""Teacher forcing: one decoder pass over output tokens that are given.

Shapes: B sequences in the batch, S source positions, T target positions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.checks import check_batch, out_of_range, refusing_what_does_not_fit
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.state import HiddenStates, Output, zero_past
from specdec_jax.functional.transforms import refusing_gradients, sharded_like_the_batch
from specdec_jax.functional.verifiers import log_probabilities, product_kernels, run_decoder
from specdec_jax.kernels.cpu import CpuKernels
from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.protocol import DecoderOutput, OptimizedVerifier, Source, Verifier

_NO_GRADIENT = (
    "the CPU kernels cannot be differentiated; "
    'load the model with SpecDec.from_pretrained(..., kernels="xla")'
)


@refusing_what_does_not_fit
@sharded_like_the_batch
def score(verifier: Verifier, source: Source, target: Source, policy: Policy) -> Array:
    """Returns the log-probability `[B, T]` of each token of `target`, and 0 past its lengths.

    These are the model's own, before any generation rule; only the policy's start token is used.
    `target.ids` leave out the start token and include the end token, as `generate` gives them.
    `jax.grad` works on a model that was loaded with `kernels="xla"`.
    """
    if not isinstance(product_kernels(verifier), CpuKernels):
        return scored_output(verifier, source, target, policy).logprobs  # type: ignore[return-value]
    output = scored_output(jax.lax.stop_gradient(verifier), source, target, policy)
    return refusing_gradients(output.logprobs, verifier, _NO_GRADIENT)


def scored_output(verifier: Verifier, source: Source, target: Source, policy: Policy) -> Output:
    """Returns the target as an output, as if the verifier had written it in one step."""
    source = check_batch(source, "source")
    target = check_batch(target, "target", len(source.lengths))
    # A source of length 0 pads the batch, and leaves its target nothing to attend to.
    target = Source(target.ids, jnp.where(source.lengths > 0, target.lengths, 0))
    memory, positions = verifier.encode(source), target.ids.shape[1]
    slots = 0 if isinstance(verifier, OptimizedVerifier) else positions
    cache = verifier.new_cache(memory, source.lengths, slots)
    decoded, logprobs, _ = teacher_force(verifier, cache, target, policy)
    is_unreadable = out_of_range(verifier, source, target)[:, None]
    logprobs = zero_past(jnp.where(is_unreadable, jnp.nan, logprobs), target.lengths)
    return Output(
        ids=target.ids,
        lengths=target.lengths,
        steps=jnp.ones_like(target.lengths),
        logprobs=logprobs,
        hidden_states=recorded_states(memory, decoded, positions) if policy.hidden_states else None,
    )


def teacher_force(
    verifier: Verifier, cache: Any, target: Source, policy: Policy
) -> tuple[DecoderOutput, Array, Any]:
    """Runs the decoder over the start token and the target, from an empty cache.

    Returns:
        The decoder's output, the target's log-probabilities `[B, T]`, and the new cache.
    """
    ids = zero_past(target.ids, target.lengths)
    inputs = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=policy.rules.start_token)
    output, cache = run_decoder(verifier, cache, inputs, Span.leading(target.lengths))
    logprobs = log_probabilities(verifier, output, ids[:, :, None], target.lengths)
    return output, logprobs[:, :, 0], cache


def recorded_states(memory: Array, given: DecoderOutput | None, slots: int) -> HiddenStates:
    """Returns buffers for `slots` hidden states, which start with those of any `given` tokens."""
    decoder = jnp.zeros((len(memory), slots, 2 * memory.shape[2]), jnp.float16)
    if given is not None:
        count = given.hidden_states.shape[1]
        decoder = decoder.at[:, :count].set(given.hidden_states.astype(jnp.float16))
    return HiddenStates(unit_rms(memory).astype(jnp.float16), decoder)
