"""A run's start from an existing drafter."""

import dataclasses

import numpy as np
from flax import nnx

from specdec_jax.drafters.card import Card, bundled_cards
from specdec_jax.drafters.kinds import part
from specdec_jax.drafters.parts import TextStatistics
from specdec_jax.drafters.storage import read_weights
from specdec_jax.errors import explained, flag, require
from specdec_jax.files.paths import Path
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options.training import DrafterConfig
from specdec_jax.runtime.pairing import check_model, design_of
from specdec_jax.runtime.pretrained import Pretrained


def warm_start(config: DrafterConfig, model: Pretrained) -> DrafterConfig:
    """The run, starting from a bundled drafter if one fits the model and no shape is asked for.

    That drafter can read the model's states and the source already, whatever the task.
    """
    for folder, card in bundled_cards():
        shape = {name: value for name, value in card.network.items() if hasattr(config, name)}
        unasked = all(getattr(config, name) == getattr(type(config), name) for name in shape)
        wanted = card.kind == config.kind and unasked and not config.start_from
        if wanted and card.design == design_of(model.config, model.tokenizer):
            return dataclasses.replace(config, start_from=folder, **shape)
    return config


def check_start(folder: Path, config: DrafterConfig, model: Pretrained) -> None:
    """Refuses to start from a drafter of another shape, or for a model of another."""
    card = Card.read(folder)
    check_model(folder, card, model)
    for name, value in ({"kind": card.kind} | card.network).items():
        asked = value if name in config.ADDED and not value else getattr(config, name, value)
        require(
            asked >= value if name == "shortlist" else asked == value,  # --shortlist is a maximum
            f"{flag(name)} is {asked}, but the drafter in {folder} has {value}",
        )


def adapted_network(
    folder: Path, config: DrafterConfig, verifier: EncoderDecoder, text: TextStatistics
) -> nnx.Module:
    """The drafter in `folder`, with this text's frequent tokens in the place of rare ones."""
    weights = read_weights(folder)
    with explained(f"the weights in {folder} do not fit its card"):
        shortlist = np.array(weights["shortlist"])
        wanted = shortlist if config.trained_part else text.shortlist(len(shortlist), config.copies)
        newcomers = wanted[~np.isin(wanted, shortlist)]
        places = np.flatnonzero(~np.isin(shortlist, wanted))[::-1][: len(newcomers)]
        shortlist[places] = newcomers
        # Each bias was learned for the evicted token, so a newcomer's starts as in a new run.
        bias = np.array(weights["output_bias"])
        bias[places] = np.log(text.frequencies[newcomers])
        weights |= {"shortlist": shortlist, "output_bias": bias}
        build = Builder(part(config.kind, "training").with_new_parts(weights), XlaKernels())
        shape = Card.read(folder).network | {name: getattr(config, name) for name in config.ADDED}
        return part(config.kind, "network").build(build, shape, verifier.config)
