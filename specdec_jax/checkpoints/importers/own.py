"""The format of a verifier that `specdec train` made."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.family import Family
from specdec_jax.errors import explained
from specdec_jax.files.encoding import read_json
from specdec_jax.files.paths import Path, write_whole
from specdec_jax.files.stored import check_version, write_record
from specdec_jax.models.builder import Fetch, named_weights
from specdec_jax.models.config import (
    LayerConfig,
    ModelConfig,
    PositionTable,
    RelativePositions,
    StackConfig,
    stored_form,
)
from specdec_jax.models.sublayers import Linear
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.sharding import to_host
from specdec_jax.text.tokenizer import Tokenizer

FAMILY = "specdec"
FORMAT_VERSION = 1
_TOKENIZER_CONFIG = "tokenizer_config.json"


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


def export_weights(model: EncoderDecoder) -> dict[str, np.ndarray]:
    """Returns the weights of a model on XLA's kernels, without the vocabulary's padding."""
    weights = {name: to_host(array) for name, array in named_weights(model).items()}
    for name, table in vars(model).items():
        if isinstance(table, Linear):
            weights[f"{name}.weight"] = weights[f"{name}.weight"][: table.columns]
    return weights


def description(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the config.json of a model that belongs to no family of transformers."""
    return {
        "model_type": FAMILY,
        "tokenizer_class": tokenizer.kind.name,
        "model": stored_form(config),
    }


def save_model(
    folder: Path,
    config: dict[str, Any],
    tensors: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    tokenizer_changes: dict[str, Any],
    generation: dict[str, Any],
) -> None:
    """Writes a checkpoint. config.json is written last, so a folder that has it is complete."""
    write_whole(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
    for name, path in tokenizer.files.items():
        if not (tokenizer_changes and name == _TOKENIZER_CONFIG):
            write_whole(folder / name, path.read_bytes())
    if tokenizer_changes:
        stored = tokenizer.files.get(_TOKENIZER_CONFIG)
        settings = (read_json(stored) if stored else {}) | tokenizer_changes
        write_whole(folder / _TOKENIZER_CONFIG, json.dumps(settings, indent=2).encode())
    write_whole(folder / "generation_config.json", json.dumps(generation, indent=2).encode())
    write_record(folder / "config.json", FORMAT_VERSION, config)
