"""The user's own rule on the scores, which runs after the checkpoint's generation rules.

Shapes: B sequences in the batch, T positions in a block, N output positions, V tokens.
"""

import inspect
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.errors import SpecDecError, explained, require, shown

_FORM = "logits_processor takes a pure JAX function fn(scores[V], tokens[N], length) -> scores[V]"


@flax.struct.dataclass
class LogitsProcessor:
    """Functions of one position, which are applied in turn. Their arrays are traced."""

    functions: tuple[Callable[[Array, Array, Array], Array], ...]

    @classmethod
    def of(cls, given: Any) -> "LogitsProcessor | None":
        """Takes None, a function, a pytree that can be called, or a list of these."""
        if given is None:
            return None
        is_list = isinstance(given, list) or (isinstance(given, tuple) and not callable(given))
        functions = tuple(map(_as_pytree, given if is_list else [given]))
        return cls(functions) if functions else None

    def __str__(self) -> str:
        """Names the functions and their arrays' shapes, in the same way in every process."""

        def described(function: Any) -> str:
            shapes = [leaf.shape for leaf in jax.tree.leaves(function)]
            while hasattr(function, "func"):
                function = function.func
            named = function if hasattr(function, "__qualname__") else type(function)
            return f"{named.__qualname__}{shapes}"

        return ", ".join(map(described, self.functions))

    def applied(self, scores: Array, tokens: Array, lengths: Array) -> Array:
        """Returns the new `scores[B, T, V]`. A position may be left with no token at all.

        Args:
            scores: The scores after the generation rules.
            tokens: `[B, T or 1, N]`, the output before each position. Drafts may follow it.
            lengths: `[B, T, 1]`, the length of that output.
        """
        lengths = lengths.clip(max=tokens.shape[2] - 1)  # Positions past the cap are never used.
        tokens = jnp.where(jnp.arange(tokens.shape[2]) < lengths, tokens, 0)
        new = jax.vmap(jax.vmap(self._at_one_position))(scores, tokens, lengths[:, :, 0])
        # Arithmetic on a banned token's -inf easily gives NaN, which would win an argmax.
        new = jnp.where(jnp.isnan(new) & ~jnp.isnan(scores), -jnp.inf, new)
        # A softmax of +inf is NaN too, so such tokens are forced as the generation rules force one.
        is_forced = new == jnp.inf
        forced = jnp.where(is_forced, jnp.float32(0), -jnp.inf)
        return jnp.where(is_forced.any(axis=2, keepdims=True), forced, new)

    def _at_one_position(self, scores: Array, tokens: Array, length: Array) -> Array:
        for function in self.functions:
            with explained(f"{_FORM}, and this one failed under jax.jit"):
                new = function(scores, tokens, length)
            is_array = isinstance(new, jax.Array | np.ndarray)
            returned = f"{new.dtype} of the shape {new.shape}" if is_array else shown(new)
            require(
                is_array and new.shape == scores.shape and jnp.issubdtype(new.dtype, jnp.floating),
                f"logits_processor must return floats of the shape [vocab_size] = {scores.shape}, "
                f"and returned {returned}",
            )
            scores = jnp.asarray(new, jnp.float32)
        return scores


def _as_pytree(function: Any) -> Any:
    """Returns a pytree of JAX arrays that can be called. A plain function is its static part."""
    require(callable(function), f"{_FORM}, or a list of them; not {shown(function)}")
    try:
        inspect.signature(function).bind("scores", "tokens", "length")
    except (TypeError, ValueError):
        raise SpecDecError(
            f"{_FORM}, and {shown(function)} does not take those three arguments. One from "
            "transformers runs in PyTorch, outside the compiled loop, so write its rule in JAX"
        ) from None
    if jax.tree_util.all_leaves([function]):
        # An object that cannot be hashed may change, so a new wrapper gets it a new program.
        static = function if _is_hashable(function) else lambda *args: function(*args)
        return jax.tree_util.Partial(static)
    with explained("the leaves of a logits_processor must be arrays or numbers"):
        return jax.tree.map(jnp.asarray, function)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
