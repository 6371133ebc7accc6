"""How the attached drafter starts, and what it is trained to do."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.attached.config import AttachedConfig
from specdec_jax.drafters.attached.network import (
    NEVER,
    RECENT,
    AttachedNetwork,
    AttachedShape,
    guesses,
)
from specdec_jax.drafters.parts import TextStatistics, shortlist_places
from specdec_jax.errors import require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.batch import Batch
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.network import Network
from specdec_jax.models.sublayers import all_live
from specdec_jax.sharding import whole

# A draft counts only if all before it passed, so each place weighs this much less than the last.
_DECAY = 0.8
# A batch with more targets than this needs much of the shortlist anyway, and scores all of it.
_MOST_TARGETS, _FEWEST_CANDIDATES = 4096, 1024
_SAMPLES = 256
_BLOCKS_FOR_A_TREE = 4  # The tree head learns from one block in this many.


def check_model(model: ModelConfig) -> None:
    """Refuses a model that this kind of drafter cannot be built for."""
    require(
        model.encoder.layer.width == model.width,
        "an attached drafter needs an encoder and a decoder of the same width; "
        "use `copy` or a smaller model",
    )


def shape_of(config: AttachedConfig, model: ModelConfig, shortlist: int) -> AttachedShape:
    sizes = "block_size", "width", "depth", "head_depth", "tree_depth", "heads", "mlp_dim"
    settings = {name: getattr(config, name) for name in (*sizes, "copying")}
    return AttachedShape(verifier_width=model.width, shortlist=shortlist, **settings)


def new_network(config: AttachedConfig, verifier: Network, text: TextStatistics) -> AttachedNetwork:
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
    verifier: Network,
    batch: Batch,
    key: Array,
    spent: float,
) -> tuple[Array, Array]:
    """The cross-entropy of the verifier's tokens as a weighted sum, and the sum of the weights."""
    (size, blocks), k = batch.cursor.shape, network.config.block_size
    tokens = batch.around(RECENT, k)
    recent = tokens[:, :, np.arange(k)[:, None] + np.arange(RECENT)]
    targets = tokens[:, :, RECENT:]

    reading = network.read(verifier, batch.source, jnp.asarray(batch.memory, jnp.float32))
    embedded = network.embed(verifier, tokens[:, :, RECENT - 2 : -1].clip(0).reshape(size, -1))
    embedded = embedded.reshape(size, blocks, k + 1, -1)
    states, cursor = jnp.asarray(batch.states, jnp.float32), jnp.asarray(batch.cursor)
    hidden = network.fill(reading, states, embedded[:, :, 1], cursor, k)

    shortlist, vocab_size = network.shortlist[...], verifier.vocab_size
    needed = shortlist_places(shortlist, targets.reshape(size, -1), vocab_size)
    wanted = batch.shape.sentences * blocks * k
    count = max(_FEWEST_CANDIDATES, wanted // 2) if wanted <= _MOST_TARGETS else len(shortlist)
    places, log_odds = candidates(key, needed, jnp.asarray(frequencies)[shortlist], count)
    output = network.output_layer(verifier, places, jnp.dtype(config.dtype))

    def summed(x: Array, matched: Array, targets: Array, first: int = 0) -> Array:
        """The loss and the weight, for `targets[B, A, n]` at the places from `first` on."""
        flat = targets.reshape(size, -1)
        listed = network.kernels.linear(x, output, all_live(x)) - log_odds
        copied = network.source_scores(x, reading, matched)
        # A token is right whether it comes from the shortlist or from any place in the source.
        column = shortlist_places(shortlist[places], flat, vocab_size)[..., None]
        right_listed = jnp.where(
            column >= 0, jnp.take_along_axis(listed, column.clip(0), -1), NEVER
        )
        right_copied = jnp.where(reading.tokens[:, None] == flat[..., None], copied, NEVER)
        right = jax.nn.logsumexp(jnp.concatenate([right_listed, right_copied], axis=-1), axis=-1)
        total = jnp.logaddexp(jax.nn.logsumexp(listed, axis=-1), jax.nn.logsumexp(copied, axis=-1))
        possible = (right > NEVER / 2).reshape(targets.shape)
        # No draft gets past the end of the output, or past a token that it cannot offer.
        weights = jnp.cumprod(possible, axis=2) * _DECAY ** (first + jnp.arange(targets.shape[2]))
        return jnp.stack([(weights * (total - right).reshape(weights.shape)).sum(), weights.sum()])

    pairs = jnp.concatenate([embedded[:, :, :-1], embedded[:, :, 1:]], axis=-1)
    matched = guesses(reading, recent.reshape(size, -1, RECENT))
    sums = summed(network.head(reading, hidden, pairs)[0], matched, targets)
    if network.tree and k > 2:
        offset = jax.random.randint(key, (), 0, blocks)
        chosen = (jnp.arange(0, blocks, _BLOCKS_FOR_A_TREE) + offset) % blocks
        parts = hidden, embedded, recent, targets
        hidden, embedded, recent, targets = (part[:, chosen] for part in parts)
        # The chain's head adds the last token of a path, so the tree's has one place fewer.
        hidden, embedded, targets = (part[:, :, :-1] for part in (hidden, embedded, targets))
        filled = network.tree.places(hidden, reading.for_tree)
        x = filled[1].reshape(size, -1, hidden.shape[-1])
        sums += summed(x, guesses(reading, recent[:, :, 0], k - 1), targets)
        x = network.tree.links(filled, embedded[:, :, 2:, None], reading.for_tree)
        sums += summed(
            x, guesses(reading, targets[:, :, :-1].reshape(size, -1, 1)), targets[:, :, 1:], 1
        )
    return sums[0], sums[1]


def candidates(key: Array, needed: Array, frequencies: Array, count: int) -> tuple[Array, Array]:
    """Picks `count` places of the shortlist, since scoring all would cost more than the layers do.

    It takes the `needed` places, draws the rest by frequency, and gives the log of each one's
    probability of being picked. With that subtracted, their softmax estimates the whole list's.
    """
    if count >= len(frequencies):
        return jnp.arange(len(frequencies)), jnp.zeros(len(frequencies))
    # For each place: the number of draws before it would first come up.
    waits = jax.random.exponential(key, frequencies.shape) / frequencies
    waits = waits.at[jnp.where(needed >= 0, needed, len(frequencies))].set(0, mode="drop")
    soonest, places = jax.lax.top_k(-waits, count + 1)
    draws = (needed >= 0).sum() - soonest[-1]
    return places[:-1], jnp.log(-jnp.expm1(-frequencies[places[:-1]] * draws))
