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

from specdec_jax.decoding import slots
from specdec_jax.decoding.batching import pad_sources
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.programs import Programs
from specdec_jax.drafters.storage import as_drafter
from specdec_jax.errors import explained, first_line, require
from specdec_jax.evaluation import hlo
from specdec_jax.evaluation.untrained import untrained_network
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, no_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options import LoadOptions
from specdec_jax.sharding import Layout, check_divides, make_mesh
from specdec_jax.training import verifier as verifier_recipe
from specdec_jax.training.batch import Batch, Frame
from specdec_jax.training.config import DrafterConfig
from specdec_jax.training.drafter_run import RECIPES
from specdec_jax.training.kinds import VerifierConfig
from specdec_jax.training.update import Updater

CHIP_BYTES = {"v4": 32 << 30, "v5e": 16 << 30, "v5p": 95 << 30, "v6e": 32 << 30}


@dataclasses.dataclass(frozen=True)
class Compiled:
    """For each chip. Work and contents are of one iteration, or one update."""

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


def judged(compile: Callable[[], tuple[int, list[Any], bool]], limit: int) -> Compiled:
    """`compile` gives the memory, the programs of an iteration, and whether they hold its loop."""
    try:
        memory, programs, looped = compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Compiled(fits=False, refusal=first_line(error))
    parts = [hlo.contents(program.as_text(), looped) for program in programs]
    contents = hlo.Contents(
        [collective for part in parts for collective in part.collectives],
        [loop for part in parts for loop in part.loops],
        sum(part.host_callbacks for part in parts),
    )
    flops = sum(program.cost_analysis()["flops"] for program in programs)
    return Compiled(memory <= limit, memory, flops, contents)


class _Unrun(Programs):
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
    shape: slots.Shape,
) -> tuple[int, list[Any], bool]:
    """`drafter` is None, `copy`, or the config of the run that trains one."""
    kernels = XlaKernels(options.dtype)
    verifier = _verifier(layout, model, kernels, options.quantize or options.dtype, layout.model)
    drafting = drafter
    if isinstance(drafter, DrafterConfig):
        build = Builder(no_weights, kernels, jnp.bfloat16)
        drafting = jax.eval_shape(
            lambda verifier: as_drafter(untrained_network(build, drafter, model), verifier),
            verifier,
        )
        drafting = _shaped(drafting, jax.tree.map(lambda _: layout.sharding(), drafting))
    programs = _Unrun(verifier, drafting, layout)
    programs.ran, size = [], layout.data * slots.encoder_rows(shape.rows)
    numbers = _rows(layout, np.zeros(size, np.int32))
    source = _rows(layout, pad_sources([], size, shape.width))
    state = slots.admit(programs, None, (source, numbers, numbers), policy, shape)
    slots.advance(programs, state, policy, 1)
    *entering, run = (program.memory_analysis() for program in programs.ran)
    working = max(
        run.temp_size_in_bytes, entering[0].temp_size_in_bytes + entering[0].output_size_in_bytes
    )
    return (
        _bytes([verifier, drafting]) + run.output_size_in_bytes + working,
        programs.ran[-1:],
        True,
    )


def training(
    layout: Layout, model: ModelConfig, config: Any, tokens: tuple[int, int], start_token: int
) -> tuple[int, list[Any], bool]:
    """One update from a batch whose sources and outputs have this many `tokens`."""
    split, width = Layout(layout.mesh, over_data=config.shard_weights), 0
    if isinstance(config, VerifierConfig):
        network = _verifier(split, model, XlaKernels(), "float32", verifier_recipe.VOCAB_MULTIPLE)
        fixed, loss = None, functools.partial(verifier_recipe.loss, config)
    else:
        build = Builder(no_weights, XlaKernels())
        network = nnx.eval_shape(lambda: untrained_network(build, config, model))
        fixed = _verifier(layout, model, XlaKernels(), "float32", layout.model)
        shares = np.full(model.vocab_size, 1 / model.vocab_size, np.float32)
        loss = functools.partial(RECIPES[config.kind].loss, config, shares)
        width = config.recorded_width(model.width)
    updater = Updater(config, split, network, loss, fixed)
    _, trained, frozen = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
    state = trained, frozen, jax.eval_shape(updater.optimizer.init, trained)
    trained, frozen, moments = state = _shaped(state, split.shardings(state))
    frame = Frame(config.rows_for(max(tokens)), *tokens, width, start_token)
    rows = math.ceil(frame.sentences / layout.data) * layout.data
    batch = _rows(layout, Batch.of([], np.zeros((rows, config.blocks_for(tokens[1]))), frame))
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
