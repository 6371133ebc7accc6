"""A run's start from an existing drafter."""

import numpy as np

from specdec_jax.data.paths import Path
from specdec_jax.drafters.card import Card
from specdec_jax.drafters.storage import Network, build_network, read_weights
from specdec_jax.errors import explained, flag, require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, given_weights
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.config import DrafterConfig
from specdec_jax.training.corpus import Corpus


def check_start(folder: Path, config: DrafterConfig, fingerprint: str) -> Card:
    card = Card.read(folder)
    card.require_model(folder, config.model, fingerprint)
    for name, value in ({"kind": card.kind} | card.network).items():
        asked = getattr(config, name, value)
        require(
            asked >= value if name == "shortlist" else asked == value,  # that one is a limit
            f"{flag(name)} is {asked}, but the drafter in {folder} has {value}",
        )
    return card


def adapted_network(folder: Path, card: Card, verifier: EncoderDecoder, corpus: Corpus) -> Network:
    """The drafter in `folder`, with this corpus's frequent tokens in the place of rare ones."""
    weights = read_weights(folder)
    with explained(f"the weights in {folder} do not fit its card"):
        shortlist = np.array(weights["shortlist"])
        wanted = corpus.shortlist(len(shortlist), copying=card.network.get("copying") == "enabled")
        newcomers = wanted[~np.isin(wanted, shortlist)]
        places = np.flatnonzero(~np.isin(shortlist, wanted))[::-1][: len(newcomers)]
        shortlist[places] = newcomers
        # A place's bias was learned for the token that has left it. A new run starts from these.
        bias = np.array(weights["output_bias"])
        bias[places] = np.log(corpus.shares[newcomers])
        weights |= {"shortlist": shortlist, "output_bias": bias}
        build = Builder(given_weights(weights), XlaKernels())
        return build_network(build, card.kind, card.network, verifier.config)
