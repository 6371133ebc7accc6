"""A checkpoint, loaded: its model, tokenizer and rules."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator

from specdec_jax.data.tokenizer import Encoded, Tokenizer
from specdec_jax.decoding.engine import keep_compiled_code
from specdec_jax.decoding.generation_config import read_rules, with_options
from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import require
from specdec_jax.kernels import choose_kernels
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.families import family_of, load_model
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options import DecodeOptions, check_dtype

# For models with relative positions, which have no limit of their own.
DEFAULT_MAX_SOURCE_TOKENS = 1024


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    verifier: EncoderDecoder
    tokenizer: Tokenizer
    default_rules: Rules

    @classmethod
    def load(cls, name: str, dtype: str = "float32") -> "Pretrained":
        check_dtype(dtype)
        kernels = choose_kernels()
        checkpoint = Checkpoint(name)
        family_of(checkpoint)
        tokenizer, rules = Tokenizer(checkpoint.file("tokenizer.json")), read_rules(checkpoint)
        keep_compiled_code()
        return cls(name, load_model(checkpoint, kernels, dtype), tokenizer, rules)

    def rules(self, options: DecodeOptions) -> Rules:
        return with_options(self.default_rules, options, self.verifier.config.max_positions)

    def source_limit(self, options: DecodeOptions) -> int:
        positions = self.verifier.config.max_positions
        limit = options.max_source_tokens or positions or DEFAULT_MAX_SOURCE_TOKENS
        require(
            limit <= (positions or limit),
            f"--max-source-tokens is {limit}, but this model has only {positions} positions",
        )
        return limit

    def encode(self, texts: Iterable[str], options: DecodeOptions) -> Iterator[Encoded]:
        """Tokenizes each text after the prefix, and at the end warns of those that it cut."""
        limit, count, cut = self.source_limit(options), 0, 0
        for text in texts:
            source = self.tokenizer.encode(options.prefix + text, limit)
            require(
                max(source.ids, default=0) < self.verifier.vocab_size,
                f"the tokenizer of {self.name} gives a token that the model lacks: {text[:60]!r}",
            )
            count, cut = count + 1, cut + source.truncated
            yield source
        if cut:
            warnings.warn(f"{cut} of {count} sources were cut to {limit} tokens", stacklevel=2)
