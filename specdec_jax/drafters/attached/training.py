"""How the attached drafter starts, and what it is trained to do."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.attached.config import AttachedConfig
from specdec_jax.drafters.attached.network import NEVER, RECENT, AttachedNetwork, AttachedShape
from specdec_jax.drafters.parts import TextStatistics, shortlist_places
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.batch import Batch
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.sharding import whole

# A draft counts only if all before it passed, so each place weighs this much less than the last.
_DECAY = 0.8
# A batch with more targets than this needs much of the shortlist anyway, and scores all of it.
_MOST_TARGETS, _FEWEST_CANDIDATES = 4096, 1024
_SAMPLES = 256


def shape_of(config: AttachedConfig, model: ModelConfig, shortlist: int) -> AttachedShape:
    chosen = ("block_size", "width", "depth", "head_depth", "heads", "mlp_dim", "copying")
    settings = {name: getattr(config, name) for name in chosen}
    return AttachedShape(verifier_width=model.width, shortlist=shortlist, **settings)


def new_network(
    config: AttachedConfig, verifier: EncoderDecoder, text: TextStatistics
) -> AttachedNetwork:
    """Random weights, with the shortlist and the input statistics of this text."""
    shortlist = text.shortlist(config.shortlist, config.copies)
    shape = shape_of(config, verifier.config, len(shortlist))
    # Only the XLA kernels have gradients.
    network = AttachedNetwork(Builder(random_weights(config.seed, gain=0.5), XlaKernels()), shape)
    network.shortlist[...] = jnp.asarray(shortlist, jnp.int32)
    network.output_bias[...] = jnp.log(text.frequencies[shortlist])
    network.memory.calibrate(text.memory)
    network.states.calibrate(text.states)
    # It embeds any token, so the sample also covers the vocabulary beyond the shortlist.
    tokens = jnp.append(shortlist, np.linspace(0, verifier.vocab_size - 1, _SAMPLES, dtype=int))
    network.embedding.calibrate(whole(verifier.embedding.rows(tokens)))
    network.output.calibrate(whole(verifier.output_matrix.rows(tokens)))
    return network


def loss(
    config: AttachedConfig,
    frequencies: np.ndarray,
    network: AttachedNetwork,
    verifier: EncoderDecoder,
    batch: Batch,
    key: Array,
    spent: float,
) -> tuple[Array, Array]:
    """The cross-entropy of the verifier's tokens as a weighted sum, and the sum of the weights."""
    (size, blocks), k = batch.cursor.shape, network.config.block_size
    tokens = batch.around(RECENT, k)
    recent = tokens[:, :, np.arange(k)[:, None] + np.arange(RECENT)].reshape(size, -1, RECENT)
    targets = tokens[:, :, RECENT:].reshape(size, -1)

    reading = network.read(verifier, batch.source, jnp.asarray(batch.memory, jnp.float32))
    embedded = network.embed(verifier, tokens[:, :, RECENT - 2 : -1].clip(0).reshape(size, -1))
    embedded = embedded.reshape(size, blocks, k + 1, -1)
    states, cursor = jnp.asarray(batch.states, jnp.float32), jnp.asarray(batch.cursor)
    hidden = network.fill(reading, states, embedded[:, :, 1], cursor, k)
    pairs = jnp.concatenate([embedded[:, :, :-1], embedded[:, :, 1:]], axis=-1)
    x, _ = network.head(reading, hidden, pairs)

    shortlist, vocab_size = network.shortlist[...], verifier.vocab_size
    needed = shortlist_places(shortlist, targets, vocab_size)
    wanted = batch.shape.sentences * blocks * k
    count = max(_FEWEST_CANDIDATES, wanted // 2) if wanted <= _MOST_TARGETS else len(shortlist)
    places, log_odds = candidates(key, needed, jnp.asarray(frequencies)[shortlist], count)
    listed = network.shortlist_scores(x, network.output_rows(verifier, places), places) - log_odds
    copied = network.source_scores(x, reading, recent)

    # A token is right whether it comes from the shortlist or from any of its places in the source.
    column = shortlist_places(shortlist[places], targets, vocab_size)[..., None]
    right_listed = jnp.where(column >= 0, jnp.take_along_axis(listed, column.clip(0), -1), NEVER)
    right_copied = jnp.where(reading.tokens[:, None] == targets[..., None], copied, NEVER)
    right = jax.nn.logsumexp(jnp.concatenate([right_listed, right_copied], axis=-1), axis=-1)
    total = jnp.logaddexp(jax.nn.logsumexp(listed, axis=-1), jax.nn.logsumexp(copied, axis=-1))
    possible = (right > NEVER / 2).reshape(size, blocks, k)
    # No draft gets past the end of the output, or past a token that it cannot offer.
    weights = jnp.cumprod(possible, axis=2) * _DECAY ** jnp.arange(k)
    return (weights * (total - right).reshape(weights.shape)).sum(), weights.sum()


def candidates(key: Array, needed: Array, frequencies: Array, count: int) -> tuple[Array, Array]:
    """Picks `count` places of the shortlist, since scoring all would cost more than the layers do.

    It takes the `needed` places, draws the rest by frequency, and gives the log of each one's
    chance of being picked. With that subtracted, their softmax estimates the whole list's.
    """
    if count >= len(frequencies):
        return jnp.arange(len(frequencies)), jnp.zeros(len(frequencies))
    # For each place: the number of draws before it would first come up.
    waits = jax.random.exponential(key, frequencies.shape) / frequencies
    waits = waits.at[jnp.where(needed >= 0, needed, len(frequencies))].set(0, mode="drop")
    soonest, places = jax.lax.top_k(-waits, count + 1)
    draws = (needed >= 0).sum() - soonest[-1]
    return places[:-1], jnp.log(-jnp.expm1(-frequencies[places[:-1]] * draws))
