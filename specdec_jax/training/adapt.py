"""A run's start from an existing drafter."""

from pathlib import Path

import numpy as np

from specdec_jax.drafters.card import Card
from specdec_jax.drafters.storage import Network, build_network, read_weights
from specdec_jax.errors import explained, require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.corpus import Corpus


def check_start(folder: Path, config: TrainConfig, fingerprint: str) -> None:
    card = Card.read(folder)
    card.require_model(folder, config.model, fingerprint)
    for name, value in ({"kind": card.kind} | card.network).items():
        asked = getattr(config, name, value)
        require(
            asked >= value if name == "shortlist" else asked == value,  # that one is a limit
            f"--{name.replace('_', '-')} is {asked}, but the drafter in {folder} has {value}",
        )


def adapted_network(folder: Path, verifier: EncoderDecoder, corpus: Corpus) -> Network:
    """The drafter in `folder`, with this corpus's frequent tokens in the place of rare ones."""
    card, weights = Card.read(folder), read_weights(folder)
    with explained(f"the weights in {folder} do not fit its card"):
        shortlist = np.array(weights["shortlist"])
        wanted = corpus.shortlist(len(shortlist), copying=card.network.get("copying") == "enabled")
        newcomers = wanted[~np.isin(wanted, shortlist)]
        places = np.flatnonzero(~np.isin(shortlist, wanted))[::-1][: len(newcomers)]
        shortlist[places] = newcomers
        weights["shortlist"] = shortlist
        build = Builder(lambda name, shape, fill: np.asarray(weights[name]), XlaKernels())
        return build_network(build, card.kind, card.network, verifier.config)
