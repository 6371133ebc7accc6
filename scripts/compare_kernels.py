"""Times other ways to write the cache, project and attend against XlaKernels', on this device."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.errors import first_line
from specdec_jax.evaluation.bench.step_cost import step_costs
from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.options import LoadOptions


class ScatterWrite(XlaKernels):
    def write(self, kv: Array, entries: Array, start: Array) -> Array:
        rows, slots = jnp.arange(len(kv))[:, None], start[:, None] + jnp.arange(entries.shape[1])
        return kv.at[rows, :, :, slots].set(entries.astype(kv.dtype), mode="drop")


class SliceWrite(XlaKernels):
    """For timing alone: it shifts a block that runs off the end, and does not cut it."""

    def write(self, kv: Array, entries: Array, start: Array) -> Array:
        block = entries.transpose(0, 2, 3, 1, 4).astype(kv.dtype)
        update = jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))
        return update(kv, block, start, 2)


class SplitProjections(XlaKernels):
    """Three products for queries, keys and values, in the place of one."""

    def linear(self, x: Array, weights: Array, columns: int, live: Array) -> Array:
        parts = jnp.split(weights, 3 if columns == 3 * x.shape[-1] else 1)
        product = super().linear
        return jnp.concatenate([product(x, part, columns, live) for part in parts], axis=-1)


@dataclasses.dataclass(frozen=True)
class LibraryAttention(XlaKernels):
    """For models with no position bias."""

    implementation: Any = "xla"

    def attend(
        self, queries: Array, kv: Array, filled: Array, span: Span, causal: bool, bias: Array | None
    ) -> Array:
        slots, places = jnp.arange(kv.shape[3]), jnp.arange(queries.shape[1])[:, None]
        last = span.start[:, None, None] + places + (0 if causal else len(slots))
        visible = (slots <= last) & (slots < filled.clip(1)[:, None, None])
        keys, values = kv.transpose(2, 0, 3, 1, 4)
        options = {"mask": visible[:, None], "scale": 1.0, "implementation": self.implementation}
        mixed = jax.nn.dot_product_attention(queries.astype(kv.dtype), keys, values, **options)
        return mixed.astype(jnp.float32)


VARIANTS = {
    "as shipped": XlaKernels(),
    "scatter write": ScatterWrite(),
    "slice write": SliceWrite(),
    "split projections": SplitProjections(),
    "jax.nn attention": LibraryAttention(),
    "cuDNN attention": LibraryAttention(implementation="cudnn"),
}


def main(shape: str = "transformer-base") -> None:
    options, sizes = LoadOptions(dtype="bfloat16"), ((1, 32), (25,))
    for name, kernels in VARIANTS.items():
        try:
            rows = step_costs(shape, options, kernels, "attached", sizes, 32, repeats=3).rows
            times = (
                f"batch {r.batch_size}, k={r.block_size}: {r.milliseconds:.2f} ms" for r in rows
            )
            print(f"{name:20}{'; '.join(times)}", flush=True)
        except Exception as error:  # a variant that this device lacks
            print(f"{name:20}failed: {first_line(error)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
