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

from specdec_jax.errors import SpecDecError, if_out_of_memory, require
from specdec_jax.files.paths import at_revision
from specdec_jax.files.rows import Row, place_of
from specdec_jax.functional.acceptance import Rule
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.rules import Rules
from specdec_jax.kernels import choose_kernels
from specdec_jax.kernels.cpu import limit_threads
from specdec_jax.models.builder import Builder, Fetch
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.families import (
    Identity,
    build_model,
    import_model,
    load_tokenizer,
)
from specdec_jax.models.importers.generation_config import GenerationConfig, read_generation_config
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options.decoding import DecodeOptions, LoadOptions, TaskOptions
from specdec_jax.runtime.compilation_cache import keep_compiled_code
from specdec_jax.runtime.device import warn_of_idle_accelerator
from specdec_jax.runtime.policy import policy_of
from specdec_jax.sharding import Layout, make_mesh
from specdec_jax.text.sentences import sentences_of
from specdec_jax.text.tokenizer import Encoded, Tokenizer
from specdec_jax.text.vocabulary import Frame

# A model with relative positions has no limit, but attention's cost grows with the length squared.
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


def sources_in(text: str, options: DecodeOptions) -> tuple[list[str], list[str]]:
    """The stretches of a row that are decoded each by itself, and the gaps around them."""
    if not options.split:
        return [text], ["", ""]
    sentences, gaps = sentences_of(text, options.source_lang)
    return [Row.of(sentence, f"a sentence of {place_of(text)}") for sentence in sentences], gaps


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
    """Everything in a checkpoint except its weights."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    generation: GenerationConfig

    @staticmethod
    def read(checkpoint: Checkpoint) -> tuple["Conventions", Fetch]:
        """Also gives the function that fetches the weights."""
        tokenizer, generation = load_tokenizer(checkpoint), read_generation_config(checkpoint)
        config, fetch = import_model(checkpoint)
        return Conventions(checkpoint.name, config, tokenizer, generation), fetch

    def generation_for(self, options: DecodeOptions) -> GenerationConfig:
        """With the user's bad words, and the target language's token if it belongs here."""
        words = {ids for word in options.bad_words for ids in self.tokenizer.spellings(word)}
        changes: dict[str, Any] = {
            "bad_words_ids": (*self.generation.bad_words_ids, *sorted(words))
        }
        if options.target_lang and (languages := self.tokenizer.languages):
            token = self.tokenizer.language(options.target_lang, "target_lang")
            changes[languages.target] = (
                token if languages.target == "decoder_start_token_id" else (token,)
            )
        return self.generation.overridden(changes)

    def target_frame(self, rules: Rules) -> Frame:
        """The special tokens that the model writes before a text, and after it."""
        usual = [] if self.tokenizer.languages else self.tokenizer.frame(TaskOptions())[0]
        return list(rules.forced_first[:1]) or usual, list(rules.end_tokens[:1])

    def policy(self, options: DecodeOptions, acceptance: Rule | None = None) -> Policy:
        policy = policy_of(self.generation_for(options), options, self.config.max_positions)
        if acceptance is None or policy.beam:
            return policy
        require(
            not (policy.acceptance or policy.sampling),
            "your own acceptance rule does not go with --beta or with sampling",
        )
        return dataclasses.replace(policy, acceptance=acceptance)

    def encoder(self, options: DecodeOptions) -> Callable[[str], Encoded]:
        """Checks the options at once. Gives a function that tokenizes the prefix and a text."""
        limit, frame = source_limit(self.config, options), self.tokenizer.frame(options)
        size, languages = self.config.source_vocab_size, self.tokenizer.languages
        if languages and languages.target != "source":
            tokens = np.atleast_1d(getattr(self.generation_for(options), languages.target))
            if not any(map(self.tokenizer.is_language, tokens)):
                warnings.warn(
                    f"{self.name} writes many languages; give --target-lang", stacklevel=3
                )

        def encode(text: str) -> Encoded:
            source = self.tokenizer.encode_source(options.prefix + text, limit, frame)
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
        """Passes the texts on, and refuses the first that is too long unless cutting is allowed."""
        limit, frame = source_limit(self.config, options), self.tokenizer.frame(options)

        def might_be_long(text: str) -> bool:
            """Most texts are far too short to need tokenizing: a byte makes two tokens at most."""
            whole = unicodedata.normalize("NFKC", options.prefix + text)
            return 2 * len(whole.encode(errors="replace")) + 4 > limit

        for text in texts:
            if text and not options.cuts_sources and might_be_long(text):
                for part in filter(might_be_long, sources_in(text, options)[0]):
                    if self.tokenizer.encode_source(options.prefix + part, limit, frame).truncated:
                        raise self._too_long(part, limit)
            yield text

    def _too_long(self, text: str, limit: int) -> SpecDecError:
        raised = "" if self.config.max_positions else ", or raise it with --max-source-tokens"
        return SpecDecError(
            f"{place_of(text)} is over the limit of {limit} tokens for a source of {self.name}; "
            f"split it, as --split sentences does, give --truncate to cut it at the limit{raised}"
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
        """`mesh` replaces the options' mesh. `bulk` picks the kernels for large batches."""
        require_no_fork()
        options = options or LoadOptions()
        limit_threads(options.threads)
        layout = Layout(make_mesh(options.mesh) if mesh is None else mesh)
        warn_of_idle_accelerator()
        kernels = choose_kernels(options.dtype, options.kernels, split=layout.model > 1, bulk=bulk)
        checkpoint = Checkpoint(at_revision(name, options.revision))
        conventions, fetch = Conventions.read(checkpoint)
        config, tokenizer = conventions.config, conventions.tokenizer
        keep_compiled_code()
        dtype = jnp.dtype(options.quantize or options.dtype)
        with if_out_of_memory(SMALLER_MODEL):
            build = Builder(fetch, kernels, dtype, layout, layout.model)
            verifier, identity = build_model(build, config)
            verifier.make_screen()
        checkpoint.warn_of_unread()
        if config.source_vocab_size:
            ids = np.array(tokenizer.output_ids(config.source_vocab_size), np.int32)
            verifier.output_ids = layout.place(ids, ())
        return cls(**vars(conventions), verifier=verifier, identity=identity, layout=layout)
