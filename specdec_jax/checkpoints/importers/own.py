"""The format of a verifier that `specdec train` made."""

from typing import Any

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.family import Family
from specdec_jax.errors import explained
from specdec_jax.files.stored import check_version
from specdec_jax.models.builder import Fetch
from specdec_jax.models.config import (
    LayerConfig,
    ModelConfig,
    PositionTable,
    RelativePositions,
    StackConfig,
    stored_form,
)
from specdec_jax.text.tokenizer import Tokenizer

FAMILY = "specdec"
FORMAT_VERSION = 1


def config_from(fields: dict[str, Any]) -> ModelConfig:
    """Rebuilds a config from its `stored_form`."""
    parts: dict[str, Any] = {
        name: StackConfig(fields[name]["depth"], LayerConfig(**fields[name]["layer"]))
        for name in ("encoder", "decoder")
    }
    kind = RelativePositions if "buckets" in fields["positions"] else PositionTable
    parts["positions"] = kind(**fields["positions"])
    return ModelConfig(**fields | parts)


def convert(checkpoint: Checkpoint) -> tuple[ModelConfig, Fetch]:
    check_version(checkpoint.config.get("format_version"), FORMAT_VERSION, checkpoint.name)
    with explained(f"the config.json of {checkpoint.name} is damaged"):
        config = config_from(checkpoint.config["model"])
    return config, lambda name, shape, fill: checkpoint.tensor(name)


OWN = Family(convert, tokenizer="T5")


def description(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the config.json of a model that belongs to no family of transformers."""
    return {
        "model_type": FAMILY,
        "tokenizer_class": tokenizer.kind.name,
        "model": stored_form(config),
    }
