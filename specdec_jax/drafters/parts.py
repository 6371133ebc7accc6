"""What the networks of both trained drafters are made of."""

from collections.abc import Iterable

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.models.layers import DecoderLayer


@flax.struct.dataclass
class Context:
    """A batch's sources, as the layers attend to them."""

    tables: tuple[Array, ...]
    lengths: Array

    @classmethod
    def of(cls, layers: Iterable[DecoderLayer], memory: Array, lengths: Array) -> "Context":
        return cls(tuple(layer.cross.table(memory, lengths) for layer in layers), lengths)


def all_live(x: Array) -> Array:
    return jnp.full(len(x), x.shape[1], jnp.int32)


def shortlist_places(shortlist: Array, tokens: Array, vocab_size: int) -> Array:
    """Where each token is on the shortlist; -1 if it is not, or is negative itself."""
    places = jnp.full(vocab_size, -1).at[shortlist].set(jnp.arange(len(shortlist)))
    return jnp.where(tokens >= 0, places[tokens], -1)


def waves(positions: Array, width: int) -> Array:
    """Sinusoidal positions."""
    rates = np.geomspace(1, 1e-3, (width + 1) // 2, dtype=np.float32)
    angles = positions[..., None].astype(jnp.float32) * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :width]
