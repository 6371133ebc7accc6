"""The model that a job is compiled for: a checkpoint, a named shape, or one yet to be trained."""

from typing import Any, cast

from specdec_jax.checkpoints.generation_settings import read_generation_config
from specdec_jax.checkpoints.importers.families import import_model, load_tokenizer
from specdec_jax.checkpoints.shapes import ConfigOnly
from specdec_jax.checkpoints.spec import ModelSpec
from specdec_jax.errors import SpecDecError, flag
from specdec_jax.models.generation_config import GenerationConfig
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.text.tokenizer import Tokenizer
from specdec_jax.training.verifier.model import new_model

# These options shape the programs through the ids that the tokenizer gives their text.
_TOKENIZED_OPTIONS = ("bad_words", "target_lang", "target_prefix")


class WeightlessModel:
    """Reads the configs at once, and the tokenizer only for options that need it."""

    def __init__(self, run: Any):
        """The model is the one that this training run names or makes."""
        self._checkpoint = checkpoint = ConfigOnly(run.model) if run.model else None
        if checkpoint:
            self._name, self.config = checkpoint.name, import_model(checkpoint)[0]
            self.generation = read_generation_config(checkpoint)
        else:
            self._name, self.config = "a new model", new_model(run, run.vocab_size)[0]
            self.generation = GenerationConfig(0, max_new_tokens=run.positions)

    def spec_for(self, options: DecodeOptions) -> ModelSpec:
        return ModelSpec(self._name, self.config, self._tokenizer_for(options), self.generation)

    def _tokenizer_for(self, options: DecodeOptions) -> Tokenizer:
        flags = [flag(name) for name in _TOKENIZED_OPTIONS if getattr(options, name)]
        if not flags:
            return cast(Tokenizer, None)  # Only those options make a policy read it.
        if self._checkpoint is None or self._checkpoint.is_shape:
            raise SpecDecError(
                f"{self._name} is only a shape, with no tokenizer for {' and '.join(flags)}; "
                "give --model a checkpoint's folder or its full hub id"
            )
        tokenizer = load_tokenizer(self._checkpoint)
        tokenizer.frame(options)  # This refuses a language that the model lacks.
        return tokenizer
