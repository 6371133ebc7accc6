"""Which programs a job runs on a slice, from its options and its training configs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from specdec_jax.decoding.accept import Relaxation
from specdec_jax.decoding.batching import bucket, shard_rows
from specdec_jax.decoding.generation_config import Defaults, read_defaults, with_options
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pretrained import source_limit
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.slots import Shape
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.errors import require
from specdec_jax.evaluation import topology
from specdec_jax.models.families import import_model
from specdec_jax.models.shapes import ConfigOnly
from specdec_jax.options import DecodeOptions, LoadOptions
from specdec_jax.sharding import Layout
from specdec_jax.training.config import DrafterConfig, TrainConfig
from specdec_jax.training.verifier import new_model

_USUAL_SOURCE_TOKENS = 1024  # for a model with no position table, whose limit few jobs come near


class Part(NamedTuple):
    description: str
    compile: Callable[[], topology.Compiled]


class PodJob:
    def __init__(self, name: str, mesh: str | None, first_run: Any):
        """`name` is the slice's. The model is the one that `first_run` names or makes."""
        self.chip_bytes = topology.chip_bytes(name)
        if first_run.model:
            checkpoint = ConfigOnly(first_run.model)
            self._model, self._defaults = import_model(checkpoint)[0], read_defaults(checkpoint)
        else:
            self._model = new_model(first_run, first_run.vocab_size)[0]
            self._defaults = Defaults(Rules(first_run.positions), {})
        self.layout: Layout = topology.slice_layout(name, mesh or first_run.mesh, self._model)

    def decoding(
        self,
        options: DecodeOptions,
        loading: LoadOptions,
        drafter: DrafterConfig | CopyDrafter | None,
    ) -> Part:
        most, asked = drafter.block_size if drafter else 0, options.block_size
        k = most if asked is None or drafter is None else asked
        require(
            k <= most or isinstance(drafter, CopyDrafter),
            f"--block-size is {k}, but this drafter drafts at most {most}",
        )
        if not (self._model.max_positions or options.max_source_tokens):
            options = dataclasses.replace(options, max_source_tokens=_USUAL_SOURCE_TOKENS)
        rules = with_options(self._defaults.rules, options, self._model.max_positions)
        relaxation = Relaxation(options.beta, options.tolerance) if options.beta > 1 else None
        policy = Policy(rules, relaxation, k, self._defaults.sampling(options))
        rows, tokens = (
            shard_rows(options.batch_size, self.layout.data),
            source_limit(self._model, options),
        )
        return self._part(
            f"batch {rows * self.layout.data}, k={k}, {loading.quantize or loading.dtype}, "
            f"{tokens} source and {rules.cap(tokens)} new tokens",
            topology.decoding,
            (loading, drafter, policy, Shape(rows, bucket(tokens), k, drafting=k > 0)),
        )

    def training(self, run: TrainConfig, tokens: int, for_each_shard: bool) -> Part:
        """With `for_each_shard`, the run's batch is that of each data shard."""
        if for_each_shard:
            run = dataclasses.replace(run, batch_tokens=run.batch_tokens * self.layout.data)
        return self._part(
            f"{run.rows_for(tokens)} sentences of {tokens} tokens, {run.dtype}",
            topology.training,
            (run, (tokens, tokens), self._defaults.rules.start_token),
        )

    def _part(self, description: str, function: Callable[..., Any], rest: tuple[Any, ...]) -> Part:
        compile = functools.partial(function, self.layout, self._model, *rest)
        return Part(description, functools.partial(topology.judged, compile, self.chip_bytes))
