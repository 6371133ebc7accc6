"""What the importer of a model family provides."""

import dataclasses
from collections.abc import Callable, Mapping

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.models.builder import Fetch
from specdec_jax.models.config import ModelConfig
from specdec_jax.text.tokenizer_files import TokenizerKind


@dataclasses.dataclass(frozen=True)
class Family:
    convert: Callable[[Checkpoint], tuple[ModelConfig, Fetch]]
    """Returns a checkpoint's shape, and a function that gives each weight under our name for it."""
    tokenizer: str
    """The class of tokenizer that a checkpoint has if it names none."""
    tokenizer_kinds: Mapping[str, TokenizerKind] = dataclasses.field(default_factory=dict)
    """Kinds that add to those in `text/kinds.py`, or that replace them for this family."""
