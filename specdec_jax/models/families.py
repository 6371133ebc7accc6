"""Picks the importer and the tokenizer for a checkpoint, and loads the model."""

import dataclasses
import hashlib

import jax.numpy as jnp
import numpy as np

from specdec_jax.data.tokenizer import Tokenizer
from specdec_jax.errors import SpecDecError, require
from specdec_jax.models import bart, own, t5
from specdec_jax.models.builder import Builder, Fetch, Fill, Shape
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.config import ACTIVATIONS, ModelConfig
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.sharding import check_divides

# Each `model_type`, with its importer and the kind of tokenizer that it has unless it says so.
_FAMILIES = {
    "t5": (t5.convert, ""),
    "mt5": (t5.convert, ""),
    "bart": (bart.convert, ""),
    "marian": (bart.convert, "Marian"),
    "mbart": (bart.convert, "MBart"),
    "m2m_100": (bart.convert, "M2M100"),
    own.FAMILY: (own.convert, ""),
}


def family_of(checkpoint: Checkpoint) -> str:
    family = checkpoint.config.get("model_type", "unnamed")
    require(
        family in _FAMILIES,
        f"{checkpoint.name} is of the model family {family!r}; "
        f"the supported families are {', '.join(_FAMILIES)}",
    )
    return family


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    usual = _FAMILIES[family_of(checkpoint)][1]
    kind = checkpoint.config.get("tokenizer_class") or usual
    return Tokenizer(kind, checkpoint.find, checkpoint.file)


def import_model(checkpoint: Checkpoint) -> tuple[ModelConfig, Fetch]:
    try:
        config, fetch = _FAMILIES[family_of(checkpoint)][0](checkpoint)
    except KeyError as key:
        raise SpecDecError(f"the config.json of {checkpoint.name} has no {key}") from key
    activation = config.decoder.layer.activation
    require(
        activation in ACTIVATIONS,
        f"{checkpoint.name} uses the activation {activation!r}, which is not supported",
    )
    return config, fetch


def build_model(build: Builder, config: ModelConfig) -> tuple[EncoderDecoder, str]:
    """The model, and a fingerprint of its weights that no type, layout or name changes.

    Saved drafters hold the fingerprint, so its definition must never change.
    """
    if build.layout:
        check_divides(build.layout.mesh, config.split_sizes)
    sample = hashlib.sha256()

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        value = build.fetch(name, shape, fill)
        if name == "embedding.weight" or name.endswith("mlp.down.weight"):
            sample.update(value[:4].astype(jnp.bfloat16).astype("<f4").tobytes())
        return value

    model = EncoderDecoder(dataclasses.replace(build, fetch=fetch), config)
    return model, sample.hexdigest()[:16]
