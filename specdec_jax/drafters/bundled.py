"""The trained drafters that come with the package."""

from specdec_jax.drafters.card import BUNDLED, Card
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import build_drafter, read_weights
from specdec_jax.models.transformer import EncoderDecoder


def bundled_drafter(verifier: EncoderDecoder, prefix: str) -> Drafter | None:
    """The one for these weights and this prefix, without spaces at its ends, if there is one."""
    for folder in sorted(BUNDLED.glob("*/")):
        card = Card.read(folder)
        if card.prefix.strip() == prefix and card.fingerprint == verifier.fingerprint():
            return build_drafter(card, read_weights(folder), verifier)
    return None
