"""How a record names a model that the caller loaded. This module imports no JAX.

Such a model cannot be loaded again by its name, and a record never causes an import.
"""

import hashlib
from typing import TYPE_CHECKING, Any

from specdec_jax.job.user_code import names_code

if TYPE_CHECKING:
    from specdec_jax.checkpoints.model import LoadedModel

_MADE_IN_PYTHON = " (made in Python)"


def name_of(model: "LoadedModel") -> str:
    return model.name if model.stored_identity else model.name + _MADE_IN_PYTHON


def names_a_checkpoint(name: str) -> bool:
    return not (names_code(name) or name.endswith(_MADE_IN_PYTHON))


def recorded_identity(model: "LoadedModel") -> dict[str, Any]:
    """Returns the checksums by which a run and its data know their model.

    Weights that are no checkpoint's may be one small update away from others, which the digest
    could miss. They also get a checksum of every value, and of the settings of `from_parts`.
    """
    checksum, generation = None, model.generation
    if model.stored_identity is None:
        tokens = generation.decoder_start_token_id, *generation.eos_token_id
        described = f"{model.identity.checksum} {tokens} {generation.max_new_tokens}"
        checksum = hashlib.sha256(described.encode()).hexdigest()[:16]
    return model.identity.recorded | {"checksum": checksum}
