"""Dropout and label smoothing."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Dropout:
    """Applies dropout, with a new mask in each call. At the rate 0 it does nothing."""

    key: Array | None = None
    rate: float = dataclasses.field(default=0.0, metadata={"static": True})
    drawn: int = 0  # This many of the key's masks have been used.

    def __call__(self, x: Array) -> Array:
        if self.key is None or not self.rate:
            return x
        key = jax.random.fold_in(self.key, self.reserve(1).drawn)
        return jnp.where(jax.random.bernoulli(key, self.rate, x.shape), 0, x / (1 - self.rate))

    def reserve(self, count: int) -> "Dropout":
        """Sets the next `count` masks aside, for a function that JAX may trace more than once."""
        reserved = dataclasses.replace(self)
        if self.rate:
            self.drawn += count
        return reserved


no_dropout = Dropout()


def smoothed_cross_entropy(logits: Array, targets: Array, smoothing: float) -> Array:
    """Returns each target's loss, with the fraction `smoothing` spread over all the classes."""
    right = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, axis=-1) - (1 - smoothing) * right - smoothing * logits.mean(-1)
