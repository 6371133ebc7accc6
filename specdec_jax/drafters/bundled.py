"""The trained drafters that come with the package."""

from specdec_jax.data.paths import matching
from specdec_jax.drafters.card import BUNDLED, Card, holds_drafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import load_drafter
from specdec_jax.models.transformer import EncoderDecoder


def bundled_drafter(verifier: EncoderDecoder, fingerprint: str, prefix: str) -> Drafter | None:
    """The one for these weights and this prefix, without spaces at its ends, if there is one."""
    for folder in filter(holds_drafter, matching(BUNDLED, "*")):
        card = Card.read(folder)
        if card.prefix.strip() == prefix and card.fingerprint == fingerprint:
            return load_drafter(folder, card, verifier)
    return None
