"""The CPU kernels against XLA's, for each instruction set that this processor runs."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from specdec_jax.kernels import ROUNDING, CpuKernels, XlaKernels, choose_kernels, instruction_sets
from specdec_jax.kernels.protocol import Span
from specdec_jax.runtime.batching import pad_sources

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="not running on a CPU")
XLA = XlaKernels()


@pytest.fixture(params=instruction_sets())
def cpu(request):
    return CpuKernels(request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def counts(*values):
    return jnp.array(values, jnp.int32)


def linear(kernels, x, weights, live):
    laid_out = jnp.asarray(kernels.lay_out(weights, (None, None))[0])
    return np.asarray(kernels.linear(jnp.asarray(x), laid_out, len(weights), live))


def assert_live_close(actual, expected, live):
    assert np.isfinite(actual).all()
    for row, count in enumerate(live.tolist()):
        np.testing.assert_allclose(actual[row, :count], expected[row, :count], atol=2e-4)


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="no compiler")
def test_the_install_built_the_kernels():
    assert instruction_sets()[-1] == "portable"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("length", "depth", "columns"),
    [
        (1, 1, 1),
        (1, 129, 17),
        (2, 33, 1077),
        (5, 7, 33),
        (7, 300, 16),
        (13, 64, 250),
        (101, 513, 47),
    ],
)
def test_linear(cpu, dtype, length, depth, columns):
    x, weights = normal(3, length, depth), normal(columns, depth).astype(jnp.dtype(dtype))
    live = counts(length, 0, (length + 1) // 2)
    together = linear(cpu, x, weights, live)
    seen = x.astype(weights.dtype) if (cpu.isa, dtype) == (ROUNDING, "bfloat16") else x
    assert_live_close(
        together, linear(XLA, seen.astype(np.float32), weights.astype("f4"), live), live
    )
    np.testing.assert_array_equal(linear(cpu, x, weights, counts(0, 0, 1))[2, 0], together[2, 0])


def test_only_bulk_work_rounds_its_inputs():
    best = CpuKernels(instruction_sets()[0]) if instruction_sets() else XlaKernels("bfloat16")
    assert choose_kernels("bfloat16", bulk=True) == best
    assert choose_kernels("bfloat16") != CpuKernels(ROUNDING)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_the_gradients_of_linear(dtype, tolerance):
    x, weights, slope = normal(2, 5, 7), normal(11, 7), normal(2, 5, 11)

    def total(x, weights):
        return (XLA.linear(x, weights.astype(dtype), 11, counts(5, 5)) * slope).sum()

    expected = slope @ weights, np.einsum("bto,bti->oi", slope, x)
    for actual, wanted in zip(jax.jit(jax.grad(total, (0, 1)))(x, weights), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=tolerance)


@pytest.mark.parametrize("width", [1, 15, 16, 100])
@pytest.mark.parametrize("centred", [False, True])
def test_normalize(cpu, width, centred):
    arguments = normal(2, 3, width) + 1, normal(width), normal(width) if centred else None, 0.01
    np.testing.assert_allclose(cpu.normalize(*arguments), XLA.normalize(*arguments), atol=1e-5)


def test_rows(cpu):
    weights, ids = normal(37, 5), jnp.array([[0, 15, 16], [36, 17, 3]])
    packed = jnp.asarray(cpu.lay_out(weights, (None, None))[0])
    np.testing.assert_array_equal(cpu.rows(packed, ids), weights[ids])


@pytest.mark.parametrize(("causal", "reach"), [(True, 5), (True, None), (False, 40), (False, None)])
@pytest.mark.parametrize(("length", "dim"), [(1, 3), (6, 16), (9, 24), (35, 64)])
def test_attend(cpu, causal, reach, length, dim):
    queries, kv = normal(3, length, 2, dim), normal(3, 77, 2, 2, dim)
    start, live = counts(0, 41, 7), counts(length, length, length // 2)
    options = {"filled": start + live if causal else counts(1, 77, 33), "span": Span(start, live)}
    options |= {"causal": causal, "bias": reach and normal(2, 2 * reach + 1)}
    actual, expected = (k.attend(queries, k.keep(kv, "float32"), **options) for k in (cpu, XLA))
    assert_live_close(np.asarray(actual), np.asarray(expected), live)


@pytest.mark.parametrize("kernels", [XLA, choose_kernels()])
def test_write_replaces_and_drops_what_does_not_fit(kernels):
    kv, entries = jnp.array(normal(2, 9, 3, 2, 5)), jnp.array(normal(2, 4, 3, 2, 5))
    expected = kv.at[0, 2:6].set(entries[0]).at[1, 7:].set(entries[1, :2])
    written = kernels.write(kernels.keep(kv, "float32"), entries, counts(2, 7))
    jax.tree.map(np.testing.assert_array_equal, written, kernels.keep(expected, "float32"))


def test_reorder_moves_the_filled_slots(cpu):
    kv, rows = normal(4, 3, 2, 9, 5), counts(1, 0, 2, 0)
    moved = cpu.reorder(jnp.asarray(kv), rows, counts(4, 4, 4, 4))
    np.testing.assert_array_equal(moved[:, :, :, :4], kv[np.asarray(rows), :, :, :4])


@pytest.mark.parametrize("size", [1, 5, 256, 257, 1000])
def test_argmax_takes_the_first_of_a_tie(cpu, size):
    scores = normal(4, 9, size).round()
    scores[0, 0], scores[0, 1, :-1] = -np.inf, -np.inf
    np.testing.assert_array_equal(cpu.argmax(scores), scores.argmax(-1))


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_block_gets_the_very_bits_of_single_steps(cpu, family, dtype):
    model = tiny.model(family, cpu, dtype)
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, (3, 20), np.int32)
    sources = [[4, 8, 15, 16, 1], [3] * 30, [9, 1]]
    prefill = jax.jit(lambda m, source: m.new_cache(m.encode(source), source.lengths, 33))
    score = jax.jit(type(model).score)
    cache = prefill(model, pad_sources(sources, 3))
    block, _ = score(model, cache, tokens, Span.leading(counts(20, 20, 20)))
    cache = prefill(model, pad_sources(sources[:1], 1))
    for place in range(20):
        step, cache = score(model, cache, tokens[:1, place, None], Span(counts(place), counts(1)))
        np.testing.assert_array_equal(step.logits[0, 0], block.logits[0, place])


def test_callers_on_many_threads_get_their_own_results(cpu):
    weights, live = normal(300, 64), counts(3)
    inputs = [normal(1, 3, 64) + index for index in range(200)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: linear(cpu, x, weights, live), inputs))
    np.testing.assert_array_equal(results, [linear(cpu, x, weights, live) for x in inputs])
