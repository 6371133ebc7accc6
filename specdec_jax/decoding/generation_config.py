"""Reads a checkpoint's generation config into Rules, and applies the user's options to them."""

import dataclasses
import re
import warnings
from typing import Any

from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import require
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.options import DecodeOptions

DEFAULT_MAX_NEW_TOKENS = 256

# Settings that change transformers' output and not ours, each with the value that turns it off.
_NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "constraints": [],
    "do_sample": False,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1.0,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
# Settings that are applied, that leave the output alone, or that only tune beam search or
# sampling, for which num_beams and do_sample speak. Any other in a generation config is named too.
_UNDERSTOOD = re.compile(
    r"(max|min)_(length|new_tokens)|.*_token_id|(begin_)?suppress_tokens|no_repeat_ngram_size"
    r"|force_bos_token_to_be_generated"
    r"|repetition_penalty|_.*|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*"
    r"|.*assistant.*|target_lookbehind|low_memory|renormalize_logits|early_stopping|length_penalty"
    r"|num_beam_groups|diversity_penalty|temperature|top_.|min_p|typical_p|.*_cutoff"
)


def read_rules(checkpoint: Checkpoint) -> Rules:
    """Like transformers, falls back to config.json when there is no generation_config.json."""
    own = checkpoint.generation_config() or {}
    config = {key: value for key, value in (own or checkpoint.config).items() if value is not None}
    off_values = {key: None for key in own if not _UNDERSTOOD.fullmatch(key)} | _NOT_APPLIED
    ignored = [
        f"{key}={config[key]}"
        for key, off in sorted(off_values.items())
        if config.get(key, off) != off
    ]
    if ignored:
        warnings.warn(
            f"decoding is greedy, and does not apply these settings of {checkpoint.name}: "
            + ", ".join(ignored),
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
    return Rules(
        max_new_tokens=config.get("max_new_tokens", longest),
        min_new_tokens=config.get("min_new_tokens", max(config.get("min_length", 0) - 1, 0)),
        start_token=start[0],
        end_tokens=ids("eos_token_id"),
        forced_first=ids("forced_bos_token_id"),
        forced_last=ids("forced_eos_token_id"),
        suppressed=ids("suppress_tokens"),
        suppressed_first=ids("begin_suppress_tokens"),
        no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
        repetition_penalty=config.get("repetition_penalty", 1.0),
    )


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
