"""The operations that each backend supplies.

Shapes: B rows of the batch, T positions, H heads, D the width of a head, S slots for keys.
A `kv` holds one layer's keys and values for S slots, in arrays of the backend's choice.

`live[B]` counts each row's leading positions that matter. The rest are padding or belong to
finished rows: a backend may skip them, and their results are finite but meaningless.
"""

from typing import Any, Protocol, TypeVar

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.sharding import Axes

Matrix = TypeVar("Matrix", np.ndarray, Array)
KV_AXES = ("batch", "heads", None, None)  # XLA's, which alone can be split by head


@flax.struct.dataclass
class Span:
    """Where a block of positions stands in each row, and how many of them matter."""

    start: Array  # [B]
    live: Array  # [B]

    @classmethod
    def leading(cls, live: Array) -> "Span":
        return cls(jnp.zeros_like(live), live)


class Kernels(Protocol):
    @property
    def name(self) -> str:
        """Names the backend in summaries."""

    def lay_out(self, weights: Matrix, axes: Axes) -> tuple[Matrix, Axes]:
        """Turns `[out, in]` weights and their logical axes into the one layout that is kept."""

    def rows(self, weights: Array, ids: Array) -> Array:
        """Rows `ids` of the `[out, in]` matrix, as float32 `[*ids.shape, in]`."""

    def linear(self, x: Array, weights: Array, columns: int, live: Array) -> Array:
        """`x[B, T, in]` times the weights, as float32 `[B, T, columns]`."""

    def normalize(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
        """LayerNorm over the last axis or, without a bias, RMSNorm."""

    def kv_dtype(self, weights: DTypeLike) -> DTypeLike:
        """The type in which keys and values are kept, for weights of this type."""

    def keep(self, entries: Array, weights: DTypeLike) -> Any:
        """`entries[B, S, H, 2, D]` as a kv, for weights of this type."""

    def write(self, kv: Any, entries: Array, start: Array) -> Any:
        """Replaces slots `start[B]` onward of the kv by `entries[B, T, H, 2, D]`.

        Entries that fall past the last slot are dropped.
        """

    def reorder(self, kv: Any, rows: Array, filled: Array) -> Any:
        """`kv[rows]`, of which only each row's first `filled[B]` slots matter."""

    def attend(
        self, queries: Array, kv: Any, filled: Array, span: Span, causal: bool, bias: Array | None
    ) -> Array:
        """Attention of scaled `queries[B, T, H, D]` over the keys and values in `kv`.

        Row b sees its first `filled[b]` slots, and its queries stand at `span.start[b]` onward.
        `bias[H, 2 * reach + 1]` is indexed by query position minus key position, clamped to reach.
        """

    def argmax(self, scores: Array) -> Array:
        """The best index along the last axis; the lowest of them in a tie."""
