"""Picks the importer for a checkpoint, and loads the model with it."""

import jax.numpy as jnp

from specdec_jax.errors import SpecDecError, require
from specdec_jax.kernels.protocol import Kernels
from specdec_jax.models import bart, t5
from specdec_jax.models.builder import Builder
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.config import ACTIVATIONS
from specdec_jax.models.transformer import EncoderDecoder

_IMPORTERS = {"bart": bart.convert, "t5": t5.convert}


def family_of(checkpoint: Checkpoint) -> str:
    family = checkpoint.config.get("model_type", "unnamed")
    require(
        family in _IMPORTERS,
        f"{checkpoint.name} is of the model family {family!r}; "
        f"the supported families are {' and '.join(_IMPORTERS)}",
    )
    return family


def load_model(checkpoint: Checkpoint, kernels: Kernels, dtype: str) -> EncoderDecoder:
    try:
        config, fetch = _IMPORTERS[family_of(checkpoint)](checkpoint)
    except KeyError as key:
        raise SpecDecError(f"the config.json of {checkpoint.name} has no {key}") from key
    activation = config.decoder.layer.activation
    require(
        activation in ACTIVATIONS,
        f"{checkpoint.name} uses the activation {activation!r}, which is not supported",
    )
    return EncoderDecoder(Builder(fetch, kernels, jnp.dtype(dtype)), config)
