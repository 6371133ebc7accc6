"""Which programs a job runs on a slice, from its options and its training configs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from specdec_jax.decoding.prefill import StateShape
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import checked_block_size
from specdec_jax.evaluation.compile import programs
from specdec_jax.models.importers.families import import_model
from specdec_jax.models.importers.generation_config import GenerationConfig, read_generation_config
from specdec_jax.models.importers.shapes import ConfigOnly
from specdec_jax.options import DecodeOptions, LoadOptions
from specdec_jax.pretrained import source_limit
from specdec_jax.runtime.batching import bucket, output_slots, shard_rows
from specdec_jax.runtime.policy import policy_of
from specdec_jax.sharding import Layout
from specdec_jax.training.verifier.model import new_model
from specdec_jax.training_options import DrafterConfig, TrainConfig

_USUAL_SOURCE_TOKENS = 1024  # for a model with no position table, since few jobs reach its limit


class Part(NamedTuple):
    description: str
    compile: Callable[[], programs.Compiled]


class PodJob:
    def __init__(self, name: str, mesh: str | None, first_run: Any):
        """`name` is the slice's. The model is the one that `first_run` names or makes."""
        self.chip_bytes = programs.chip_bytes(name)
        if first_run.model:
            checkpoint = ConfigOnly(first_run.model)
            self._model = import_model(checkpoint)[0]
            self._generation = read_generation_config(checkpoint)
        else:
            self._model = new_model(first_run, first_run.vocab_size)[0]
            self._generation = GenerationConfig(0, max_new_tokens=first_run.positions)
        self.layout: Layout = programs.slice_layout(name, mesh or first_run.mesh, self._model)

    def decoding(
        self,
        options: DecodeOptions,
        loading: LoadOptions,
        drafter: DrafterConfig | CopyDrafter | None,
    ) -> Part:
        own = drafter.block_size if drafter else 0
        k = own if options.block_size is None or drafter is None else options.block_size
        checked_block_size(k, None if isinstance(drafter, CopyDrafter) else own)
        if not (self._model.max_positions or options.max_source_tokens):
            options = dataclasses.replace(options, max_source_tokens=_USUAL_SOURCE_TOKENS)
        policy = policy_of(self._generation, options, self._model.max_positions)
        rules, tokens = policy.rules, source_limit(self._model, options)
        rows, slots = shard_rows(options.batch_size, self.layout.data), bucket(tokens)
        shape = StateShape(rows, output_slots(rules, slots), k, k > 0, rules.start_token)
        return self._part(
            f"batch {rows * self.layout.data}, k={k}, {loading.quantize or loading.dtype}, "
            f"{tokens} source and {rules.cap(tokens)} new tokens",
            programs.decoding,
            (loading, drafter, dataclasses.replace(policy, k=k), shape, slots),
        )

    def training(self, run: TrainConfig, tokens: int, for_each_shard: bool) -> Part:
        """With `for_each_shard`, the run's batch is that of each data shard."""
        if for_each_shard:
            run = dataclasses.replace(run, batch_tokens=run.batch_tokens * self.layout.data)
        return self._part(
            f"{run.rows_for(tokens)} sentences of {tokens} tokens, {run.dtype}",
            programs.training,
            (run, (tokens, tokens), self._generation.decoder_start_token_id),
        )

    def _part(self, description: str, function: Callable[..., Any], rest: tuple[Any, ...]) -> Part:
        compile = functools.partial(function, self.layout, self._model, *rest)
        return Part(description, functools.partial(programs.measured, compile, self.chip_bytes))
