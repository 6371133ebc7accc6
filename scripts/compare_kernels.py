"""Times other ways to write the cache and to attend against XlaKernels', on this device."""

import contextlib
import dataclasses
import sys
from typing import Any
from unittest import mock

import jax
from jax import Array

from specdec_jax.errors import first_line
from specdec_jax.evaluation.bench.step_cost import step_costs
from specdec_jax.kernels import xla_attention, xla_kernels
from specdec_jax.options.decoding import LoadOptions


def by_cudnn(
    queries: Array, keys: Array, values: Array, offsets: Array, cap: float | None
) -> Array:
    assert cap is None, "cuDNN applies no soft cap"
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    shape = len(keys), keys.shape[2], queries.shape[1], keys.shape[1]
    queries, bias = queries.astype(keys.dtype), jax.numpy.broadcast_to(offsets, shape)
    mixed = jax.nn.dot_product_attention(
        queries, keys, values, bias.astype(keys.dtype), scale=1.0, implementation="cudnn"
    )
    return mixed.astype("float32")


# Each variant sets some fields of XlaKernels, and replaces some names in kernels/xla_attention.py.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "as shipped": ({}, {}),
    "write by product": ({"cache_write": "product"}, {}),
    "write by scatter": ({"cache_write": "scatter"}, {}),
    "attend in chunks": ({}, {"_CHUNKED_BYTES": 0, "_CHUNKED_BYTES_ON_GPU": 0}),
    "attend at once": ({}, {"_CHUNKED_BYTES": 2**60, "_CHUNKED_BYTES_ON_GPU": 2**60}),
    "attend by products": ({"few_products": 0}, {}),
    "attend by cuDNN": ({"few_products": 0}, {"_attention_by_products_on_gpu": by_cudnn}),
}


def main(shape: str = "t5-small") -> None:
    options, sizes = LoadOptions(dtype="bfloat16"), ((1, 64), (7,))
    for name, (fields, changes) in VARIANTS.items():
        jax.clear_caches()
        try:
            with (
                mock.patch.multiple(xla_attention, **changes)
                if changes
                else contextlib.nullcontext()
            ):
                kernels = dataclasses.replace(xla_kernels("bfloat16", jax.devices()[0]), **fields)
                rows = step_costs(shape, options, kernels, "attached", sizes, 32, repeats=3).rows
            times = (
                f"batch {r.batch_size}, k={r.block_size}: {r.milliseconds:.2f} ms" for r in rows
            )
            print(f"{name:20}{'; '.join(times)}", flush=True)
        except Exception as error:  # This device lacks the variant.
            print(f"{name:20}failed: {first_line(error)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
