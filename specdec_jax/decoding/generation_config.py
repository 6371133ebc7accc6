"""Reads a checkpoint's generation config, and applies the user's options to it."""

import dataclasses
import re
import warnings
from typing import Any

import numpy as np

from specdec_jax.decoding.beam import Beam
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.sampling import Sampling
from specdec_jax.errors import require
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.options import DecodeOptions

DEFAULT_MAX_NEW_TOKENS = 256

# Settings that change transformers' output and not ours, each with the value that turns it off.
_NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "constraints": [],
    "diversity_penalty": 0.0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1.0,
    "max_time": None,
    "min_p": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "typical_p": 1.0,
    "watermarking_config": None,
}
# Settings that are applied or that leave the output alone. Any other is named too.
_UNDERSTOOD = re.compile(
    r"(max|min)_(length|new_tokens)|.*_token_id|(begin_)?suppress_tokens|no_repeat_ngram_size"
    r"|force_bos_token_to_be_generated"
    r"|repetition_penalty|_.*|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*"
    r"|.*assistant.*|target_lookbehind|low_memory|renormalize_logits|early_stopping|length_penalty"
    r"|num_beams|do_sample|temperature|top_[kp]"
)
_EARLY_STOPPING = {True: "full", False: "likely"}


@dataclasses.dataclass(frozen=True)
class Defaults:
    rules: Rules
    settings: dict[str, Any]  # the whole config, for beam search and sampling

    def beam(self, options: DecodeOptions) -> Beam:
        stopping = self._chosen(options, "early_stopping", False)
        return Beam(
            int(options.num_beams),
            float(self._chosen(options, "length_penalty", 1)),
            _EARLY_STOPPING.get(stopping, stopping),
            self.settings.get("renormalize_logits", False),
        )

    def sampling(self, options: DecodeOptions) -> Sampling | None:
        if not options.samples:
            return None
        top_k, top_p = self._chosen(options, "top_k", 0), self._chosen(options, "top_p", 1)
        return Sampling(
            np.uint32(options.seed),
            float(self._chosen(options, "temperature", 1)) or 1.0,
            int(top_k) or None,
            float(top_p) if top_p < 1 else None,
        )

    def warn_if_unasked(self, model: str, options: DecodeOptions) -> None:
        beams, samples = self.settings.get("num_beams", 1), self.settings.get("do_sample")
        if (beams > 1 or samples) and options.num_beams == 1 and not options.samples:
            how = f"--num-beams {beams}" if beams > 1 else "--temperature"
            warnings.warn(f"decoding is greedy, though {model} asks for {how}", stacklevel=5)

    def _chosen(self, options: DecodeOptions, name: str, default: Any) -> Any:
        value = getattr(options, name)
        return self.settings.get(name, default) if value is None else value


def read_defaults(checkpoint: Checkpoint) -> Defaults:
    """Like transformers, falls back to config.json when there is no generation_config.json."""
    own = checkpoint.generation_config() or {}
    config = {key: value for key, value in (own or checkpoint.config).items() if value is not None}
    words = config.pop("bad_words_ids", [])
    config["bad_words_ids"] = [word for word in words if len(word) > 1]
    off_values = {key: None for key in own if not _UNDERSTOOD.fullmatch(key)} | _NOT_APPLIED
    ignored = [
        f"{key}={config[key]}"
        for key, off in sorted(off_values.items())
        if config.get(key, off) != off
    ]
    if ignored:
        warnings.warn(
            f"these settings of {checkpoint.name} are not applied: {', '.join(ignored)}",
            stacklevel=2,
        )

    def ids(key: str) -> tuple[int, ...]:
        value = config.get(key, ())
        return (value,) if isinstance(value, int) else tuple(value)

    if config.get("force_bos_token_to_be_generated"):  # the older spelling
        config.setdefault("forced_bos_token_id", ids("bos_token_id"))
    start = ids("decoder_start_token_id") or ids("bos_token_id")
    require(start, f"{checkpoint.name} names no decoder_start_token_id")
    # max_length and min_length count the decoder's start token.
    longest = config.get("max_length", DEFAULT_MAX_NEW_TOKENS + 1) - 1
    banned = {word[0] for word in words if len(word) == 1} - set(ids("eos_token_id"))
    rules = Rules(
        max_new_tokens=config.get("max_new_tokens", longest),
        min_new_tokens=config.get("min_new_tokens", max(config.get("min_length", 0) - 1, 0)),
        start_token=start[0],
        end_tokens=ids("eos_token_id"),
        forced_first=ids("forced_bos_token_id"),
        forced_last=ids("forced_eos_token_id"),
        suppressed=(*ids("suppress_tokens"), *sorted(banned)),
        suppressed_first=ids("begin_suppress_tokens"),
        no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
        repetition_penalty=config.get("repetition_penalty", 1.0),
    )
    return Defaults(rules, config)


def as_generation_config(defaults: Defaults, rules: Rules) -> dict[str, Any]:
    """What `read_defaults` reads as these defaults with these rules."""
    kept = ("length_penalty", "early_stopping", "renormalize_logits")
    return {name: defaults.settings[name] for name in kept if name in defaults.settings} | {
        "max_new_tokens": rules.max_new_tokens,
        "min_new_tokens": rules.min_new_tokens,
        "decoder_start_token_id": rules.start_token,
        "eos_token_id": rules.end_tokens,
        "forced_bos_token_id": rules.forced_first,
        "forced_eos_token_id": rules.forced_last,
        "suppress_tokens": rules.suppressed,
        "begin_suppress_tokens": rules.suppressed_first,
        "no_repeat_ngram_size": rules.no_repeat_ngram_size,
        "repetition_penalty": rules.repetition_penalty,
    }


def with_options(rules: Rules, options: DecodeOptions, max_positions: int | None) -> Rules:
    names = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty")
    changes = {name: value for name in names if (value := getattr(options, name)) is not None}
    rules = dataclasses.replace(rules, **changes)
    if max_positions and rules.max_new_tokens > max_positions:
        require(
            options.max_new_tokens is None,
            f"--max-new-tokens is {rules.max_new_tokens}, "
            f"but this model has only {max_positions} positions",
        )
        rules = dataclasses.replace(rules, max_new_tokens=max_positions)
    require(
        (options.min_new_tokens or 0) <= rules.max_new_tokens,
        f"--min-new-tokens is {rules.min_new_tokens}, above the cap of {rules.max_new_tokens}; "
        "raise --max-new-tokens",
    )
    return rules
