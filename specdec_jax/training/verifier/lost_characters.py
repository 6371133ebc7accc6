"""Finds the characters of the targets that a checkpoint's vocabulary has no tokens for."""

import collections
from collections.abc import Iterable

from specdec_jax.errors import option, require, warn
from specdec_jax.files.examples import Example
from specdec_jax.text.tokenizer import Tokenizer
from specdec_jax.training.verifier.config import VerifierConfig

_TOLERATED = 0.05  # Up to this fraction of the targets may lose characters, with a warning.
_SHOWN = 20  # A message names this many characters, the most frequent first.


def check_targets(config: VerifierConfig, pairs: Iterable[Example], tokenizer: Tokenizer) -> None:
    """Reports the targets that would teach the unknown token, and refuses if many would."""
    characters: collections.Counter[str] = collections.Counter()
    total = affected = 0
    for pair in pairs:
        total += 1
        if lost := tokenizer.lost_in_target(str(pair.target)):
            affected += 1
            characters.update(lost)
    if not affected:
        return
    names = [repr(character) for character, _ in characters.most_common(_SHOWN)]
    more = f" and {len(characters) - _SHOWN} more" if len(characters) > _SHOWN else ""
    problem = (
        f"{affected} of {total} targets have characters that the vocabulary of {config.model} "
        f"lacks, so the model would learn to write its unknown token for {' '.join(names)}{more}"
    )
    require(
        config.allow_unknown_tokens or affected <= _TOLERATED * total,
        f"{problem}; replace them, fine-tune a model that has them, "
        f"or give {option('allow_unknown_tokens', True)} to train anyway",
    )
    warn(problem, stacklevel=2)
