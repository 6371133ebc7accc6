"""The encoder's or the decoder's layers, with their positions and their outer norms."""

from typing import Generic, TypeVar

import jax
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.protocol import Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import Positions, PositionTable, RelativePositions, StackConfig
from specdec_jax.models.grouped_attention import rotary_view
from specdec_jax.models.layers import DecoderLayer, Layer
from specdec_jax.models.regularization import Dropout, no_dropout
from specdec_jax.models.sublayers import Norm, View

Kind = TypeVar("Kind", bound=Layer)


def distance_buckets(positions: RelativePositions, causal: bool) -> np.ndarray:
    """Returns T5's bucket for each query-minus-key distance from -reach to reach.

    Near distances have a bucket each, and the buckets of far ones widen geometrically. It computes
    in float32, as the checkpoints did, since rounding decides some boundaries.
    """
    distance = np.arange(-positions.reach, positions.reach + 1)
    count = positions.buckets if causal else positions.buckets // 2
    size = distance.clip(0) if causal else abs(distance)
    near = count // 2
    octaves = np.log(size.clip(near).astype(np.float32) / near)
    far = near + (octaves / float(np.log(positions.reach / near)) * (count - near)).astype(int)
    buckets = np.where(size < near, size, far.clip(max=count - 1))
    return buckets if causal else np.where(distance < 0, buckets + count, buckets)


class Stack(nnx.Module, Generic[Kind]):
    def __init__(
        self,
        build: Builder,
        config: StackConfig,
        kind: type[Kind],
        positions: Positions,
        embedding_norm: bool,
    ):
        self.config, self.position_config = config, positions
        self.norm_first, self.causal = config.layer.norm_first, kind is DecoderLayer
        self.layers = nnx.List(
            [kind(build / "layers" / i, config.layer) for i in range(config.depth)]
        )
        # `norm` comes after the last layer if layers normalise first, and otherwise after the
        # embeddings. mBART has a norm in both places.
        has_norm = self.norm_first or embedding_norm
        has_both = self.norm_first and embedding_norm
        self.norm = Norm(build / "norm", config.layer) if has_norm else None
        self.first_norm = Norm(build / "first_norm", config.layer) if has_both else None
        self.positions: nnx.Variable  # Rotary positions have no weights.
        if isinstance(positions, RelativePositions):
            tables = config.depth if positions.for_each_layer else 1
            shape = tables * positions.buckets, config.layer.heads
            self.positions = build.param("positions", shape, (None, "heads"), "normal")
        elif isinstance(positions, PositionTable):
            shape = positions.count, config.layer.width
            if positions.trained:
                self.positions = build.param("positions", shape, (None, "embed"), "normal")
            else:
                self.positions = build.frozen("positions", shape, "zeros")

    def enter(self, embedded: Array, span: Span) -> tuple[Array, list[View]]:
        """Returns the first layer's input, and what each layer's attention sees."""
        x, positions = embedded * self.config.input_scale, self.position_config
        if isinstance(positions, RelativePositions):
            buckets = distance_buckets(positions, self.causal)
            first_rows = range(0, self.positions.shape[0], positions.buckets)
            views = [View(span, self.causal, self.positions[row + buckets].T) for row in first_rows]
            if not positions.for_each_layer:
                views *= len(self.layers)
        elif isinstance(positions, PositionTable):
            # A block may run off the table. Those positions are past the cap and never kept.
            table = self.positions[...]
            if not positions.trained:
                table = jax.lax.stop_gradient(table)
            x += table.at[span.positions(x.shape[1])].get(mode="clip")
            views = [View(span, self.causal)] * len(self.layers)
        else:
            sizes = x.shape[1], self.config.layer.head_dim
            by_pattern = {
                pattern: rotary_view(pattern, span, self.causal, *sizes)
                for pattern in dict.fromkeys(self.config.patterns)
            }
            views = [by_pattern[pattern] for pattern in self.config.patterns]
        norm = self.first_norm if self.norm_first else self.norm
        return (norm(x, span.live) if norm else x), views

    def leave(self, x: Array, live: Array) -> Array:
        """Applies the norm after the last layer, if there is one."""
        return self.norm(x, live) if self.norm and self.norm_first else x

    def encode(
        self, embedded: Array, lengths: Array, drop: Dropout = no_dropout, remat: bool = False
    ) -> Array:
        x, views = self.enter(embedded, Span.leading(lengths))
        x = drop(x)
        for layer, view in zip(self.layers, views, strict=True):
            x = layer.run(x, view, drop=drop, remat=remat)
        return self.leave(x, lengths)
