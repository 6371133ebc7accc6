"""The trained drafters that come with the package."""

from pathlib import Path

from specdec_jax.drafters.card import Card
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import build_drafter, read_weights
from specdec_jax.models.transformer import EncoderDecoder

FOLDER = Path(__file__).parent.parent / "bundled"


def bundled_drafter(verifier: EncoderDecoder, prefix: str) -> Drafter | None:
    """The one for these weights and this prefix, without spaces at its ends, if there is one."""
    for folder in sorted(FOLDER.glob("*/")):
        card = Card.read(folder)
        if card.prefix.strip() == prefix and card.fingerprint == verifier.fingerprint():
            return build_drafter(card, read_weights(folder), verifier)
    return None
