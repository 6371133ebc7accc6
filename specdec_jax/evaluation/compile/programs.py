"""Compiles the real programs for a TPU slice that is not here, with shapes in place of arrays."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import topologies
from jax.sharding import NamedSharding, PartitionSpec

from specdec_jax.decoding import loop
from specdec_jax.decoding.policy import Policy
from specdec_jax.decoding.prefill import StateShape, admit, empty_state
from specdec_jax.drafters.kinds import part, recorded_width
from specdec_jax.errors import explained, first_line, require
from specdec_jax.evaluation.compile import hlo
from specdec_jax.evaluation.untrained import untrained_drafter, untrained_network
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.batch import BatchShape
from specdec_jax.models.builder import Builder, no_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options import LoadOptions
from specdec_jax.runtime.batching import pad_sources
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.scheduler import sources_at_once
from specdec_jax.sharding import Layout, check_divides, make_mesh
from specdec_jax.training.data.batches import batch_of
from specdec_jax.training.update import Updater
from specdec_jax.training.verifier import model as verifier_model
from specdec_jax.training.verifier.config import VerifierConfig
from specdec_jax.training_options import DrafterConfig

CHIP_BYTES = {"v4": 32 << 30, "v5e": 16 << 30, "v5p": 95 << 30, "v6e": 32 << 30}


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The figures for each chip. Work and contents are of one step, or one update."""

    fits: bool
    memory_bytes: int | None = None
    flops: float | None = None
    contents: hlo.Contents | None = None
    refusal: str | None = None  # the compiler's, for want of memory


def chip_bytes(topology: str) -> int:
    chip = re.fullmatch(rf"({'|'.join(CHIP_BYTES)}):\d+(x\d+)+", topology)
    require(
        chip, f"--topology takes the form v5e:8x8, for {', '.join(CHIP_BYTES)}; not {topology!r}"
    )
    return CHIP_BYTES[topology.partition(":")[0]]


def slice_layout(topology: str, mesh: str | None, model: ModelConfig) -> Layout:
    with explained(f"the TPU compiler does not know the slice {topology}"):
        devices = topologies.get_topology_desc(topology, platform="tpu").devices
    layout = Layout(make_mesh(mesh, devices))
    check_divides(layout.mesh, model.split_sizes)
    return layout


def measured(compile: Callable[[], tuple[int, list[Any], bool]], limit: int) -> Compiled:
    """`compile` gives the memory, the programs of an iteration, and whether they hold its loop."""
    try:
        memory, programs, looped = compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Compiled(fits=False, refusal=first_line(error))
    parts = [hlo.contents(program.as_text(), looped) for program in programs]
    contents = hlo.Contents(
        [collective for each in parts for collective in each.collectives],
        [name for each in parts for name in each.loops],
        sum(each.host_callbacks for each in parts),
    )
    flops = sum(program.cost_analysis()["flops"] for program in programs)
    return Compiled(memory <= limit, memory, flops, contents)


class _Unrun(Engine):
    """Compiles each call, and gives the shapes of its result."""

    ran: list[Any]

    def _execute(self, compiled: jax.stages.Compiled, arguments: tuple[Any, ...]) -> Any:
        self.ran.append(compiled)
        return _shaped(compiled.out_info, compiled.output_shardings)


def decoding(
    layout: Layout,
    model: ModelConfig,
    options: LoadOptions,
    drafter: Any,
    policy: Policy,
    shape: StateShape,
    source_slots: int,
) -> tuple[int, list[Any], bool]:
    """`drafter` is None, `copy`, or the config of the run that trains one."""
    kernels = XlaKernels(options.dtype)
    verifier = _verifier(layout, model, kernels, options.quantize or options.dtype, layout.model)
    drafting = drafter
    if isinstance(drafter, DrafterConfig):
        build = Builder(no_weights, kernels, jnp.bfloat16)
        drafting = jax.eval_shape(functools.partial(untrained_drafter, build, drafter), verifier)
        drafting = _shaped(drafting, jax.tree.map(lambda _: layout.sharding(), drafting))
    engine = _Unrun(verifier, drafting, layout)
    engine.ran, size = [], layout.data * sources_at_once(shape.rows)
    numbers = _rows(layout, np.zeros(size, np.int32))
    source = _rows(layout, pad_sources([], size, source_slots))
    state = engine.call(empty_state, (source, numbers), shape=shape)
    state = engine.call(admit, (state, source, numbers, numbers), donate=True, shape=shape)
    engine.call(loop.run, (state,), (policy, 1), donate=True)
    working = max(program.memory_analysis().temp_size_in_bytes for program in engine.ran)
    return _bytes([verifier, drafting, state]) + working, engine.ran[-1:], True


def training(
    layout: Layout, model: ModelConfig, config: Any, tokens: tuple[int, int], start_token: int
) -> tuple[int, list[Any], bool]:
    """One update from a batch whose sources and outputs have this many `tokens`."""
    split, width = Layout(layout.mesh, over_data=config.shard_weights), 0
    if isinstance(config, VerifierConfig):
        network = _verifier(split, model, XlaKernels(), "float32", verifier_model.VOCAB_MULTIPLE)
        fixed, loss = None, functools.partial(verifier_model.loss, config)
    else:
        build = Builder(no_weights, XlaKernels())
        network = nnx.eval_shape(lambda: untrained_network(build, config, model))
        fixed = _verifier(layout, model, XlaKernels(), "float32", layout.model)
        frequencies = np.full(model.vocab_size, 1 / model.vocab_size, np.float32)
        loss = functools.partial(part(config.kind, "training").loss, config, frequencies)
        width = recorded_width(config.kind, model.width)
    updater = Updater(config, split, network, loss, fixed)
    _, trained, frozen = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
    state = trained, frozen, jax.eval_shape(updater.optimizer.init, trained)
    trained, frozen, moments = state = _shaped(state, split.shardings(state))
    frame = BatchShape(config.rows_for(max(tokens)), *tokens, width, start_token)
    rows = math.ceil(frame.sentences / layout.data) * layout.data
    batch = _rows(layout, batch_of([], np.zeros((rows, config.blocks_for(tokens[1]))), frame))
    inputs = fixed, batch, np.zeros(2, np.uint32), (0, 0), 0.0
    gradients: Any = updater.gradients.lower(trained, frozen, *inputs).compile()
    totals = _shaped(gradients.out_info, gradients.output_shardings)
    apply: Any = updater.apply.lower(trained, moments, totals, 0.0).compile()
    working = max(program.memory_analysis().temp_size_in_bytes for program in (gradients, apply))
    held = [state, fixed, batch, *[totals] * min(config.accumulate, 2)]
    held += [trained] * (config.average > 1)
    return _bytes(held) + working, [gradients, apply], False


def _verifier(
    layout: Layout, model: ModelConfig, kernels: XlaKernels, dtype: str, multiple: int
) -> Any:
    build = Builder(no_weights, kernels, jnp.dtype(dtype), vocab_multiple=multiple)
    verifier = nnx.eval_shape(lambda: EncoderDecoder(build, model))
    return _shaped(verifier, layout.shardings(verifier))


def _shaped(tree: Any, shardings: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, jax.tree.leaves(shardings), strict=True)
    return jax.tree.unflatten(
        structure, (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in pairs)
    )


def _rows(layout: Layout, tree: Any) -> Any:
    by_row = NamedSharding(layout.mesh, PartitionSpec("data"))
    return _shaped(tree, jax.tree.map(lambda _: by_row, tree))


def _bytes(tree: Any) -> int:
    """On one chip."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)
