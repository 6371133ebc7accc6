"""A checkpoint, loaded: its model, tokenizer and rules."""

import dataclasses
import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from specdec_jax.data.rows import place_of
from specdec_jax.data.tokenizer import Encoded, Tokenizer
from specdec_jax.decoding.generation_config import Defaults, read_defaults, with_options
from specdec_jax.decoding.programs import keep_compiled_code
from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import SpecDecError, if_out_of_memory, require
from specdec_jax.kernels import choose_kernels
from specdec_jax.models.builder import Builder
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.families import Identity, build_model, import_model, load_tokenizer
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options import DecodeOptions, LoadOptions, at_revision
from specdec_jax.sharding import Layout, make_mesh

# For models with relative positions, which have no limit of their own. Attention's cost has one.
DEFAULT_MAX_SOURCE_TOKENS = 8192
SMALLER_MODEL = "use --dtype bfloat16 or --quantize int8, or split the model with --mesh model=N"

Text = TypeVar("Text", str, str | None)
_first_process: int | None = None


def require_no_fork() -> None:
    """JAX's threads do not survive a fork, so a forked child would wait for them for ever."""
    global _first_process
    _first_process = _first_process or os.getpid()
    require(
        _first_process == os.getpid(),
        "this process was forked after a model was loaded, and JAX cannot run in it; start workers "
        'with multiprocessing.get_context("spawn"), and load the model in each',
    )


def source_limit(model: ModelConfig, options: DecodeOptions) -> int:
    positions = model.max_positions
    limit = options.max_source_tokens or positions or DEFAULT_MAX_SOURCE_TOKENS
    require(
        limit <= (positions or limit),
        f"--max-source-tokens is {limit}, but this model has only {positions} positions",
    )
    return limit


@dataclasses.dataclass(frozen=True)
class Conventions:
    """All that a checkpoint says, but for its weights."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    defaults: Defaults

    def rules(self, options: DecodeOptions) -> Rules:
        rules, languages = self.defaults.rules, self.tokenizer.languages
        if options.target_lang and languages:
            token = self.tokenizer.language(options.target_lang, "target_lang")
            changes: dict[str, Any] = {"start_token": token, "forced_first": (token,)}
            rules = dataclasses.replace(
                rules,
                **{name: value for name, value in changes.items() if name == languages.target},
            )
        return with_options(rules, options, self.config.max_positions)

    def encoder(self, options: DecodeOptions) -> Callable[[str], Encoded]:
        """Checks the options at once, and tokenizes a text after the prefix."""
        limit, frame = source_limit(self.config, options), self.tokenizer.frame(options)
        size, languages = self.config.source_vocab_size, self.tokenizer.languages
        rules = self.rules(options)
        named: dict[str, Any] = {
            "forced_first": rules.forced_first,
            "start_token": [rules.start_token],
        }
        if (
            languages
            and languages.target in named
            and not any(map(self.tokenizer.is_language, named[languages.target]))
        ):
            warnings.warn(f"{self.name} writes many languages; give --target-lang", stacklevel=3)

        def encode(text: str) -> Encoded:
            source = self.tokenizer.encode(options.prefix + text, limit, frame)
            if source.truncated and not options.cuts_sources:
                raise self._too_long(text, limit)
            require(
                max(source.ids, default=0) < (size or self.config.vocab_size),
                f"{place_of(text)} has a token that the tokenizer of {self.name} knows "
                "and its model lacks",
            )
            return source

        return encode

    def fitting(self, texts: Iterable[Text], options: DecodeOptions) -> Iterator[Text]:
        """Passes the texts on, and refuses the first that would be cut without leave."""
        limit, frame = source_limit(self.config, options), self.tokenizer.frame(options)
        for text in texts:
            if text and not options.cuts_sources:
                # Most texts are far too short to need tokenizing: a byte makes two tokens at most.
                whole = options.prefix + text
                size = len(unicodedata.normalize("NFKC", whole).encode(errors="replace"))
                if 2 * size + 4 > limit and self.tokenizer.encode(whole, limit, frame).truncated:
                    raise self._too_long(text, limit)
            yield text

    def _too_long(self, text: str, limit: int) -> SpecDecError:
        raised = "" if self.config.max_positions else ", or raise it with --max-source-tokens"
        return SpecDecError(
            f"{place_of(text)} is over the limit of {limit} tokens for a source of {self.name}; "
            f"split it, give --truncate to cut it at the limit{raised}"
        )

    def encode(self, texts: Iterable[str], options: DecodeOptions) -> Iterator[Encoded]:
        """Tokenizes each text, and at the end warns of those that it cut."""
        count = cut = 0
        for source in map(self.encoder(options), texts):
            count, cut = count + 1, cut + source.truncated
            yield source
        self.warn_of_cuts(cut, count, options)

    def warn_of_cuts(self, cut: int, count: int, options: DecodeOptions) -> None:
        if cut:
            limit = source_limit(self.config, options)
            warnings.warn(f"{cut} of {count} sources were cut to {limit} tokens", stacklevel=3)


@dataclasses.dataclass(frozen=True)
class Pretrained(Conventions):
    verifier: EncoderDecoder
    identity: Identity
    layout: Layout

    @classmethod
    def load(
        cls,
        name: str,
        options: LoadOptions | None = None,
        mesh: Mesh | None = None,
        bulk: bool = False,
    ) -> "Pretrained":
        """`mesh` stands in for the one that the options name. `bulk` is for distilling."""
        require_no_fork()
        options = options or LoadOptions()
        layout = Layout(make_mesh(options.mesh) if mesh is None else mesh)
        kernels = choose_kernels(options.dtype, split=layout.model > 1, bulk=bulk)
        checkpoint = Checkpoint(at_revision(name, options.revision))
        tokenizer, defaults = load_tokenizer(checkpoint), read_defaults(checkpoint)
        keep_compiled_code()
        config, fetch = import_model(checkpoint)
        dtype = jnp.dtype(options.quantize or options.dtype)
        with if_out_of_memory(SMALLER_MODEL):
            build = Builder(fetch, kernels, dtype, layout, layout.model)
            verifier, identity = build_model(build, config)
        checkpoint.warn_of_unread()
        if config.source_vocab_size:
            ids = np.array(tokenizer.output_ids(config.source_vocab_size), np.int32)
            verifier.output_ids = layout.place(ids, ())
        return cls(checkpoint.name, config, tokenizer, defaults, verifier, identity, layout)
