"""The tokens that generation rules ban or penalise, as short lists that any backend can apply."""

import flax.struct
import jax.numpy as jnp
from jax import Array

NONE = -1  # in a list of tokens
_FEW = 8  # a list this short is compared with the vocabulary, and a longer one is scattered


@flax.struct.dataclass
class Limits:
    banned: tuple[Array, ...] = ()  # lists of tokens, each [B, T, any length]
    penalised: tuple[Array, ...] = ()
    penalty: float = flax.struct.field(pytree_node=False, default=1.0)

    def applied(self, scores: Array) -> Array:
        """To `scores[B, T, V]`, element by element, so a sharded vocabulary is never gathered."""
        if self.penalised:
            # XLA would turn a division by a constant into a product with its reciprocal, which
            # rounds differently from transformers and the CPU kernels. It leaves an array alone.
            factors = jnp.where(listed(self.penalised, scores.shape), self.penalty, 1.0)
            scores = jnp.where(scores < 0, scores * factors, scores / factors)
        return (
            jnp.where(listed(self.banned, scores.shape), -jnp.inf, scores)
            if self.banned
            else scores
        )


def listed(lists: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    """`[B, T, V]`: whether each token is on one of its position's lists."""
    marks = jnp.zeros(shape, bool)
    rows, places = jnp.indices((*shape[:2], 1), sparse=True)[:2]
    for ids in lists:
        if ids.shape[2] > _FEW:
            marks = marks.at[rows, places, ids].set(True, mode="drop", wrap_negative_indices=False)
        else:
            for index in range(ids.shape[2]):
                marks |= jnp.arange(shape[2]) == ids[:, :, index, None]
    return marks
