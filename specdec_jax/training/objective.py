"""What the block drafter is trained to do."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from specdec_jax.drafters.block_network import BlockNetwork
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.corpus import Batch

# A draft counts only if all before it passed, so each place weighs this much less than the last.
_DECAY = 0.8


def block_loss(
    network: BlockNetwork, verifier: EncoderDecoder, batch: Batch
) -> tuple[Array, Array]:
    """The cross-entropy of the verifier's tokens, and how many drafts of a block would pass."""
    size, blocks, k = *batch.cursor.shape, network.config.block_size
    tokens = jnp.asarray(batch.tokens)
    embedded = network.embed(verifier, tokens[:, :, :-1].clip(0).reshape(size, -1))
    embedded = embedded.reshape(size, blocks, k + 1, -1)
    context = network.context(jnp.asarray(batch.memory, jnp.float32), jnp.asarray(batch.lengths))
    states = jnp.asarray(batch.states, jnp.float32)
    hidden = network.block(context, states, embedded[:, :, 1], jnp.asarray(batch.cursor), k)
    earlier, previous = (embedded[:, :, i : i + k].reshape(hidden.shape) for i in (0, 1))
    logits = network.logits(hidden, earlier, previous, network.output_rows(verifier))

    shortlist = network.shortlist[...]
    places = jnp.full(verifier.vocab_size, -1).at[shortlist].set(jnp.arange(len(shortlist)))
    targets = jnp.where(tokens[:, :, 2:] >= 0, places[tokens[:, :, 2:]], -1)
    # No draft gets past the end of the output, or past a token that is not on the shortlist.
    reachable = jnp.cumprod(targets >= 0, axis=2)
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits, targets.clip(0).reshape(size, -1)
    ).reshape(targets.shape)
    weights = reachable * _DECAY ** jnp.arange(k)
    right = jax.lax.stop_gradient(logits).argmax(-1).reshape(targets.shape) == targets
    return (weights * losses).sum() / weights.sum().clip(1), jnp.cumprod(right, 2).sum(2).mean()
