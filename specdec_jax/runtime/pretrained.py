"""A loaded checkpoint: its model, its tokenizer and its generation rules."""

import dataclasses
import hashlib
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from specdec_jax.errors import if_out_of_memory, option, require
from specdec_jax.files.paths import at_revision
from specdec_jax.files.token_ids import SpecialTokens
from specdec_jax.functional.acceptance import AcceptanceRule
from specdec_jax.functional.policies import Policy, policy_of
from specdec_jax.functional.rules import Rules
from specdec_jax.functional.token_lists import BOUNDARY, BadWords
from specdec_jax.functional.verifiers import product_kernels
from specdec_jax.kernels import choose_kernels
from specdec_jax.kernels.cpu import limit_threads
from specdec_jax.models.builder import Builder, Fetch, Fill, Shape
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.families import (
    Identity,
    build_model,
    import_model,
    load_tokenizer,
)
from specdec_jax.models.importers.generation_config import GenerationConfig, read_generation_config
from specdec_jax.models.importers.unsupported_settings import require_supported
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options.decoding import DecodeOptions, HubOptions, LoadOptions, TaskOptions
from specdec_jax.runtime.compilation_cache import keep_compiled_code
from specdec_jax.runtime.device import warn_of_idle_accelerator
from specdec_jax.sharding import Layout, make_mesh, put_on_mesh
from specdec_jax.text.tokenizer import Tokenizer
from specdec_jax.text.vocabulary import Frame

# A model with relative positions has no limit, but attention's cost grows with the length squared.
DEFAULT_MAX_SOURCE_TOKENS = 8192
# A phrase has a few hundred spellings in tokens, and their number and length vary widely. A table
# of this length and size holds those of any few phrases, so they all share one compiled program.
_SMALLEST_TABLE_OF_SPELLINGS = 32, 1024

_first_process: int | None = None


def smaller_model_advice() -> str:
    return (
        f"use {option('dtype', 'bfloat16')} or {option('quantize', 'int8')}, "
        f"or split the model with {option('mesh', 'model=N')}"
    )


def require_no_fork() -> None:
    """Refuses to run in a forked child, which would wait for JAX's lost threads for ever."""
    global _first_process
    _first_process = _first_process or os.getpid()
    require(
        _first_process == os.getpid(),
        "this process was forked after a model was loaded, and JAX cannot run in it; start workers "
        'with multiprocessing.get_context("spawn"), and load the model in each',
    )


def require_finite(verifier: Any) -> None:
    """Refuses weights that hold NaN or infinity, as loading a checkpoint does."""
    for path, is_sound in jax.tree.leaves_with_path(jax.device_get(_are_sound(verifier))):
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        require(is_sound, f"the new verifier is damaged: {name} holds NaN or infinity")


@jax.jit
def _are_sound(verifier: Any) -> Any:
    def is_sound(path: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
        # An infinite bias or mask is a way to ban a token, or to hide a position.
        may_be_infinite = re.search("bias|mask", jax.tree_util.keystr(path))
        return (~jnp.isnan(array) if may_be_infinite else jnp.isfinite(array)).all()

    return jax.tree.map_with_path(is_sound, verifier)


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
        """Returns a checkpoint's conventions, and the function that fetches its weights."""
        tokenizer, generation = load_tokenizer(checkpoint), read_generation_config(checkpoint)
        config, fetch = import_model(checkpoint)
        return Conventions(checkpoint.name, config, tokenizer, generation), fetch

    def generation_for(self, options: DecodeOptions) -> GenerationConfig:
        """Returns the generation config for the user's task, settings and target language."""
        changes: dict[str, Any] = {}
        if options.target_lang and (languages := self.tokenizer.languages):
            token = self.tokenizer.language(options.target_lang, "target_lang")
            changes[languages.target] = (
                token if languages.target == "decoder_start_token_id" else (token,)
            )
        config = self.generation.for_options(options).overridden(changes)
        self._require_in_vocabulary(config)
        return config

    def _require_in_vocabulary(self, config: GenerationConfig) -> None:
        named = {
            "decoder_start_token_id": [config.decoder_start_token_id],
            "eos_token_id": sorted(config.eos_token_id)[:1],  # One that can be written is enough.
            "forced_bos_token_id": config.forced_bos_token_id,
            "forced_eos_token_id": config.forced_eos_token_id,
            "bad_words_ids": [token for word in config.bad_words_ids for token in word],
        }
        for name, tokens in named.items():
            highest = max(tokens, default=0)
            require(
                highest < self.config.vocab_size,
                f"the generation config has the token {highest} in {name}, and {self.name} has "
                f"only {self.config.vocab_size} tokens",
            )

    def target_frame(self, rules: Rules) -> Frame:
        """Returns the special tokens that the model writes before a text, and after it."""
        usual = []
        if self.tokenizer.kind.opens_outputs and not self.tokenizer.languages:
            usual = self.tokenizer.frame(TaskOptions())[0]
        return list(rules.forced_first[:1]) or usual, list(rules.end_tokens[:1])

    def special_tokens(self, options: DecodeOptions) -> SpecialTokens:
        """Returns the tokens that may stand around the ids that a caller gives."""
        rules, pad = self.rules(options), self.generation.pad_token_id
        if pad is None:
            pad = self.tokenizer.pad_token
        first = next(iter(self.target_frame(rules)[0]), None)
        return SpecialTokens(pad, rules.start_token, rules.end_tokens, first)

    def rules(self, options: DecodeOptions) -> Rules:
        """Returns the generation rules without refusing unsupported settings, as scoring needs."""
        return policy_of(self.generation_for(options), options, self.config.max_positions).rules

    def policy(self, options: DecodeOptions, acceptance: AcceptanceRule | None = None) -> Policy:
        config, positions = self.generation_for(options), self.config.max_positions
        require_supported(self.name, config.unsupported, options)
        policy = policy_of(config, options, positions, acceptance)
        if not options.bad_words:
            return policy
        banned = self.tokenizer.banned(options.bad_words)
        words = [*config.bad_words_ids, *banned.anywhere]
        words += [(BOUNDARY, *word) for word in banned.after_boundary]
        is_boundary = np.isin(np.arange(self.config.vocab_size), banned.boundaries)
        bad_words = BadWords.of(words, is_boundary, _SMALLEST_TABLE_OF_SPELLINGS)
        return dataclasses.replace(
            policy, rules=dataclasses.replace(policy.rules, bad_words=bad_words)
        )


@dataclasses.dataclass(frozen=True)
class Pretrained(Conventions):
    """A checkpoint whose weights are on the devices."""

    verifier: Any  # An `EncoderDecoder`, unless the user has replaced it with another `Verifier`.
    identity: Identity  # The checksums of the weights as they were loaded.
    layout: Layout
    loaded_as: LoadOptions
    stored_config: dict[str, Any]  # The checkpoint's config.json.
    checksum: str  # Unlike those of `identity`, this covers every value of the weights.
    commit: str | None = None  # The hub's commit, unless the checkpoint is a folder.

    @classmethod
    def load(
        cls,
        name: str,
        options: LoadOptions | None = None,
        mesh: Mesh | None = None,
        bulk: bool = False,
        hub: HubOptions | None = None,
        subfolder: str = "",
    ) -> "Pretrained":
        """Loads a checkpoint. `mesh` replaces the options' mesh, and `bulk` means large batches."""
        require_no_fork()
        options = options or LoadOptions()
        limit_threads(options.threads)
        layout = Layout(make_mesh(options.mesh) if mesh is None else mesh)
        warn_of_idle_accelerator()
        kernels = choose_kernels(options.dtype, options.kernels, split=layout.model > 1, bulk=bulk)
        checkpoint = Checkpoint(at_revision(name, options.revision), hub, subfolder)
        conventions, fetch = Conventions.read(checkpoint)
        config, tokenizer = conventions.config, conventions.tokenizer
        keep_compiled_code()
        dtype = jnp.dtype(options.quantize or options.dtype)
        sums: dict[str, int] = {}

        def summed_fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
            value = fetch(name, shape, fill)
            # Sines, and the products that merge an adapter, may round otherwise on another machine.
            if not name.endswith("positions") and checkpoint.adapter is None:
                sums[name] = int(value.view(f"u{value.itemsize}").sum(dtype=np.uint64))
            return value

        with if_out_of_memory(smaller_model_advice()):
            build = Builder(summed_fetch, kernels, dtype, layout, layout.model)
            verifier, identity = build_model(build, config)
            if config.source_vocab_size:
                verifier.set_output_ids(tokenizer.output_ids(config.source_vocab_size))
            verifier = verifier.with_screen()
        return cls(
            **vars(conventions),
            verifier=verifier,
            identity=identity,
            layout=layout,
            loaded_as=options,
            stored_config=checkpoint.config,
            checksum=hashlib.sha256(repr(sorted(sums.items())).encode()).hexdigest()[:16],
            commit=checkpoint.commit,
        )

    @property
    def kernels_name(self) -> str:
        return product_kernels(self.verifier).name

    def plain_verifier(self) -> Any:
        """Returns the verifier's pytree without its screen, which new weights would outdate."""
        verifier = jax.tree.map(lambda array: array, self.verifier)
        if isinstance(verifier, EncoderDecoder):
            verifier.screen = None
        return verifier

    def with_verifier(self, verifier: Any) -> "Pretrained":
        """Returns this checkpoint with other weights, which are placed on its mesh."""
        require(
            verifier.vocab_size == self.config.vocab_size,
            f"the new verifier has {verifier.vocab_size} tokens, "
            f"and the tokenizer of {self.name} is for {self.config.vocab_size}",
        )
        verifier = put_on_mesh(verifier, self.layout.shardings(verifier))
        require_finite(verifier)
        if isinstance(verifier, EncoderDecoder):
            verifier = verifier.with_screen()
        return dataclasses.replace(self, verifier=verifier)
