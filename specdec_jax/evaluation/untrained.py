"""Drafters of a real shape with no training, for costing and compiling."""

import dataclasses
from typing import Any

from specdec_jax.data.paths import Path
from specdec_jax.drafters.storage import Network, build_network
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig
from specdec_jax.training.drafter_run import RECIPES
from specdec_jax.training.kinds import CONFIGS


def default_config(kind: str, **changes: Any) -> Any:
    return CONFIGS[kind](model="", output=Path(), **changes)  # type: ignore[call-arg]


def untrained_network(build: Builder, config: Any, model: ModelConfig) -> Network:
    """`config` is that of a run of either kind of drafter."""
    shortlist = min(config.shortlist, model.vocab_size)
    shape = RECIPES[config.kind].shape_of(config, model, shortlist)
    return build_network(build, config.kind, dataclasses.asdict(shape), model)
