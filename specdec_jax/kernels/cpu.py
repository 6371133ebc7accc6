"""The kernels in `csrc/`, called through `jax.ffi`."""

import ctypes
import dataclasses
import functools
import importlib.util
import itertools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.kernels.protocol import Matrix, Span
from specdec_jax.sharding import Axes

PANEL = 16  # kPanel in csrc/jobs.h
ROUNDING = "avx512bf16"  # the instruction set that rounds a bfloat16 matrix's input to that type


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Loads the kernels, and names the sets that this processor runs, best first.

    Empty if the install could not compile them.
    """
    spec = importlib.util.find_spec("_specdec_kernels")
    if spec is None:
        return ()
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        warnings.warn(f"the CPU kernels do not load, so XLA does the work: {error}", stacklevel=2)
        return ()
    for operation in ("linear", "normalize", "attend", "write", "reorder", "argmax"):
        name = f"specdec_{operation}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    library.specdec_isa.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.specdec_isa, itertools.count()))
    return tuple(name.decode() for name in names)


@dataclasses.dataclass(frozen=True)
class CpuKernels:
    """Weights are `[panels, in, PANEL]`, float32, bfloat16 or int8. A kv is `[B, H, 2, S, D]`."""

    isa: str

    @property
    def name(self) -> str:
        return f"CPU kernel ({self.isa})"

    @property
    def _index(self) -> np.int32:
        return np.int32(instruction_sets().index(self.isa))

    def lay_out(self, weights: Matrix, axes: Axes) -> tuple[Matrix, Axes]:
        if spare := -len(weights) % PANEL:
            weights = weights.__array_namespace__().pad(weights, ((0, spare), (0, 0)))
        return weights.reshape(-1, PANEL, weights.shape[1]).swapaxes(1, 2), (*axes, None)

    def rows(self, weights: Array, ids: Array) -> Array:
        return weights.at[ids // PANEL, :, ids % PANEL].get(mode="clip").astype(jnp.float32)

    def linear(self, x: Array, weights: Array, columns: int, live: Array) -> Array:
        batch, length, depth = x.shape
        chex.assert_shape([weights, live], [(-(-columns // PANEL), depth, PANEL), (batch,)])
        assert weights.dtype in (jnp.float32, jnp.bfloat16, jnp.int8)
        out = jax.ShapeDtypeStruct((batch, length, columns), jnp.float32)
        return jax.ffi.ffi_call("specdec_linear", out)(x, weights, live, isa=self._index)

    def normalize(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
        offset = jnp.zeros_like(weight) if bias is None else bias
        chex.assert_shape([weight, offset], x.shape[-1:])
        call = jax.ffi.ffi_call("specdec_normalize", jax.ShapeDtypeStruct(x.shape, jnp.float32))
        return call(x, weight, offset, centre=bias is not None, epsilon=np.float32(epsilon))

    def kv_dtype(self, weights: DTypeLike) -> DTypeLike:
        return jnp.float32

    def keep(self, entries: Array, weights: DTypeLike) -> Array:
        return entries.transpose(0, 2, 3, 1, 4)

    def write(self, kv: Array, entries: Array, start: Array) -> Array:
        batch, heads, _, _, dim = kv.shape
        chex.assert_shape([entries, start], [(batch, None, heads, 2, dim), (batch,)])
        out = jax.ShapeDtypeStruct(kv.shape, kv.dtype)
        call = jax.ffi.ffi_call("specdec_write", out, input_output_aliases={0: 0})
        return call(kv, entries, start)

    def reorder(self, kv: Array, rows: Array, filled: Array) -> Array:
        chex.assert_shape([rows, filled], kv.shape[:1])
        out = jax.ShapeDtypeStruct(kv.shape, kv.dtype)
        call = jax.ffi.ffi_call("specdec_reorder", out, input_output_aliases={0: 0})
        return call(kv, rows.astype(jnp.int32), filled)

    def attend(
        self, queries: Array, kv: Array, filled: Array, span: Span, causal: bool, bias: Array | None
    ) -> Array:
        batch, _, heads, dim = queries.shape
        if bias is None:
            bias = jnp.zeros((heads, 1), jnp.float32)
        chex.assert_shape([kv, bias], [(batch, heads, 2, None, dim), (heads, None)])
        counts = filled, span.start, span.live
        chex.assert_shape(counts, (batch,))
        call = jax.ffi.ffi_call("specdec_attend", jax.ShapeDtypeStruct(queries.shape, jnp.float32))
        return call(queries, kv, bias, *counts, causal=causal, isa=self._index)

    def argmax(self, scores: Array) -> Array:
        out = jax.ShapeDtypeStruct(scores.shape[:-1], jnp.int32)
        return jax.ffi.ffi_call("specdec_argmax", out)(scores, isa=self._index)
