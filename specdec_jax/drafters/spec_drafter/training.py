"""How the Spec-Drafter starts, and what it is trained to do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.parts import TextStatistics, shortlist_places, waves
from specdec_jax.drafters.spec_drafter.config import SpecDrafterConfig
from specdec_jax.drafters.spec_drafter.network import (
    MASK,
    POSITIONS,
    SpecDrafterNetwork,
    SpecDrafterShape,
)
from specdec_jax.errors import option, require
from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.batch import Batch
from specdec_jax.models.builder import Builder, Fill, Shape, random_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.layers import Dropout, keep_all
from specdec_jax.models.network import Network
from specdec_jax.models.regularization import dropout, smoothed_cross_entropy
from specdec_jax.models.sublayers import Linear
from specdec_jax.sharding import whole


def check_model(model: ModelConfig) -> None:
    """Refuses a model that this kind of drafter cannot be built for."""
    advice = f"use {option('kind', 'attached')}"
    require(
        model.source_vocab_size is None,
        f"an independent drafter needs one vocabulary for both languages; {advice}",
    )
    require(
        model.network is None,
        f"an independent drafter cannot copy the encoder of this architecture; {advice}",
    )


def shape_of(
    config: SpecDrafterConfig, model: ModelConfig, shortlist: int, scale: float = 1.0
) -> SpecDrafterShape:
    scale *= model.embedding_scale
    return SpecDrafterShape(config.block_size, shortlist, config.encoder_depth, config.depth, scale)


def new_network(
    config: SpecDrafterConfig, verifier: Network, text: TextStatistics
) -> SpecDrafterNetwork:
    """The verifier's embeddings and encoder, under a random decoder."""
    shortlist = text.shortlist(config.shortlist, copying=False)
    table, width = _plain(verifier.source_embedding or verifier.embedding), verifier.config.width
    # T5's embeddings are so large that this learning rate could not move them, so they are scaled.
    scale = float(np.sqrt(np.mean(table[shortlist] ** 2) * width))
    given = {
        "shortlist": shortlist,
        "output_bias": np.log(text.frequencies[shortlist]),
        "embedding.weight": table / scale,
        "positions": np.asarray(waves(jnp.arange(POSITIONS), width)),
    }
    random = random_weights(config.seed, gain=0.5)

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        if name.startswith("encoder."):
            return _from_encoder(verifier, name, shape, config.encoder_depth)
        return given[name] if name in given else random(name, shape, fill)

    shape = shape_of(config, verifier.config, len(shortlist), scale)
    return SpecDrafterNetwork(Builder(fetch, XlaKernels()), shape, verifier.config)


def _plain(linear: Linear) -> np.ndarray:
    return whole(linear.rows(jnp.arange(linear.columns)))


def _from_encoder(verifier: Network, name: str, shape: Shape, depth: int) -> np.ndarray:
    """A weight of a `depth`-layer encoder that computes what the verifier's does.

    A deeper one repeats each layer, and a repeat starts by adding nothing. A shallower one takes
    evenly spaced layers, and so cannot be the same.
    """
    *path, leaf = name.split(".")
    stack = verifier.config.encoder
    owner: object = verifier
    if path[1:2] == ["layers"]:
        index, path = int(path[2]), path[3:]
        before, own, after = (i * stack.depth // depth for i in (index - 1, index, index + 1))
        owner = verifier.encoder.layers[own]
        if before == own and path[-1] in ("out", "down"):
            return np.zeros(shape, np.float32)
        # Where the norm follows the sum, its gain and offset must apply once in a run of repeats.
        spare = {"attention_norm": before == own, "mlp_norm": after == own}
        if not stack.layer.norm_first and spare.get(path[0]):
            return np.ones(shape, np.float32) if leaf == "weight" else np.zeros(shape, np.float32)
    module = functools.reduce(getattr, path, owner)
    if isinstance(module, Linear) and leaf == "weight":
        return _plain(module)
    return whole(getattr(module, leaf)[...])


def loss(
    config: SpecDrafterConfig,
    frequencies: np.ndarray,
    network: SpecDrafterNetwork,
    verifier: Network,
    batch: Batch,
    key: Array,
    spent: float,
) -> tuple[Array, Array]:
    """The smoothed cross-entropy summed over the masks that glancing left, and their number."""
    k, (glance_key, drop_key) = network.config.block_size, jax.random.split(key)
    drop, output = dropout(drop_key, config.dropout), jnp.asarray(batch.output)
    prefix = network.begin(batch.source, 1 + output.shape[1], drop)
    span = Span(jnp.ones(len(output), jnp.int32), (output >= 0).sum(1, dtype=jnp.int32))
    prefix = network.extend(prefix, output.clip(0), span, drop)
    tokens, rows = batch.around(0, k), network.output_layer()
    targets = shortlist_places(network.shortlist[...], tokens, verifier.vocab_size)
    scored = targets >= 0

    def logits(inputs: Array, drop: Dropout) -> Array:
        hidden = network.fill(prefix, inputs, jnp.asarray(batch.cursor), drop)
        return network.logits(hidden, rows).reshape(*tokens.shape, -1)

    inputs = jnp.full_like(tokens, MASK)
    if config.glancing or config.glancing_end:
        wrong = jax.lax.stop_gradient(logits(inputs, keep_all)).argmax(-1) != targets
        ratio = config.glancing + (config.glancing_end - config.glancing) * spent
        revealed = glance(glance_key, wrong, scored, ratio)
        inputs, scored = jnp.where(revealed, tokens, MASK), scored & ~revealed
    losses = smoothed_cross_entropy(logits(inputs, drop), targets, config.label_smoothing)
    return jnp.where(scored, losses, 0).sum(), scored.sum(dtype=jnp.float32)


def glance(key: Array, wrong: Array, scored: Array, ratio: float) -> Array:
    """Picks, at random among a block's scored masks, `ratio` times as many as were wrong."""
    count = jnp.floor((wrong & scored).sum(-1, keepdims=True) * ratio)
    order = jnp.where(scored, jax.random.uniform(key, scored.shape), 2)
    return order.argsort(-1).argsort(-1) < count
