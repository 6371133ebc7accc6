"""A model's generation config, with the user's options applied to it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec_jax.errors import explained, require, shown
from specdec_jax.options.decoding import (
    LENGTH_PENALTIES,
    MAX_COUNT,
    MAX_NEW_TOKENS,
    MAX_NGRAM_SIZE,
    LengthOptions,
    TaskOptions,
)
from specdec_jax.options.not_given import NotGiven
from specdec_jax.options.unsupported_settings import UNSUPPORTED, unsupported_in
from specdec_jax.text.words import begins_with

# These are the numbers that we read, each with its type and its bounds.
NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_length": (int, 2, math.inf),  # This and min_length count the decoder's start token.
    "max_new_tokens": (int, 1, math.inf),
    "min_length": (int, -1, MAX_NEW_TOKENS),
    "min_new_tokens": (int, 0, MAX_NEW_TOKENS),
    "no_repeat_ngram_size": (int, 0, MAX_NGRAM_SIZE),
    "num_beams": (int, 0, math.inf),
    "top_k": (int, 0, MAX_COUNT),
    "repetition_penalty": (float, 0.001, 1000),
    "length_penalty": (float, LENGTH_PENALTIES.low, LENGTH_PENALTIES.high),
    "temperature": (float, 0, 1000),
    "top_p": (float, 0, 1),
}
_TOKEN = (int, 0, 2**24)
_TOKEN_LISTS = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)

# These fields of `GenerationConfig` are not copied from the settings of the same name.
_OWN_FIELDS = ("tasks", "unsupported", "default_prefix")

# These change no token that a job writes, so they only get a warning. Each has its neutral value.
NOT_APPLIED = {"max_time": None, "num_return_sequences": 1, "remove_invalid_values": False}
# We apply these settings, or they leave the output alone. A warning names any other.
_UNDERSTOOD = re.compile(
    r"(max|min)_(length|new_tokens)|.*_token_id|(begin_)?suppress_tokens|no_repeat_ngram_size"
    r"|force_bos_token_to_be_generated|bad_words_ids|prefix"
    r"|repetition_penalty|_.*|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*"
    r"|.*assistant.*|target_lookbehind|low_memory|renormalize_logits|early_stopping|length_penalty"
    r"|num_beams|do_sample|temperature|top_[kp]"
    r"|generation_kwargs|prompt_lookup_num_tokens|max_matching_ngram_size"
)


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """The settings that we read, under transformers' names, which our options have too."""

    decoder_start_token_id: int
    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    pad_token_id: int | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    unsupported: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that we cannot apply. A job whose output they would change is refused."""
    tasks: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """The `task_specific_params` of the model's config.json."""
    default_prefix: str = ""
    """The `prefix` of the model's config.json."""

    @classmethod
    def of(cls, start_token: Any, end_tokens: Any, max_new_tokens: Any) -> "GenerationConfig":
        """Returns the config of a model that has no checkpoint, from a caller's arguments."""
        tokens = [start_token, *np.ravel(end_tokens).tolist()]
        require(
            all(isinstance(token, int | np.integer) and token >= 0 for token in tokens),
            f"start_token and end_tokens must be token ids, not {shown(tokens)}",
        )
        cap = LengthOptions(max_new_tokens=max_new_tokens).max_new_tokens
        return cls(int(start_token), tuple(tokens[1:]), max_new_tokens=cap)

    @property
    def task_prefixes(self) -> list[str]:
        prefixes = [self.default_prefix, *(task.get("prefix") for task in self.tasks.values())]
        return [prefix for prefix in prefixes if prefix and isinstance(prefix, str)]

    def prefix_for(self, options: TaskOptions, source: object = "") -> str:
        """Returns the text to put before a source: the options' prefix, or else the default.

        Token ids do not get the default, nor does a text that already begins with it.
        """
        if not isinstance(options.prefix, NotGiven):
            return options.prefix
        lacks_it = isinstance(source, str) and not begins_with(source, self.default_prefix)
        return self.default_prefix if lacks_it else ""

    def overridden(self, values: Mapping[str, Any]) -> "GenerationConfig":
        """Returns a copy with those of `values` that are settings and are not None."""
        given = {name: values[name] for name in vars(self) if values.get(name) is not None}
        return dataclasses.replace(self, **given)

    def task(self, name: str) -> Mapping[str, Any]:
        """Returns the settings of one of the checkpoint's tasks, with its `prefix`."""
        require(self.tasks, f"--task is {name!r}, but this checkpoint has no task_specific_params")
        require(name in self.tasks, f"--task takes {', '.join(self.tasks)} here, not {name!r}")
        return {key: value for key, value in self.tasks[name].items() if value is not None}

    def for_options(self, options: TaskOptions) -> "GenerationConfig":
        """Returns this config, overridden by the user's task and then by their own config."""
        config = self
        if options.task is not None:
            config = config._with_settings(self.task(options.task), f"the task {options.task}")
        return config._with_settings(options.generation_settings, "generation_config")

    def _with_settings(self, settings: Mapping[str, Any], owner: str) -> "GenerationConfig":
        # `implied_options` turns num_return_sequences into our option of that name.
        refused = not_applied({**settings, "num_return_sequences": 1})
        require(not refused, f"{owner} has settings that cannot be applied: {', '.join(refused)}")
        if not settings:
            return self
        unsupported = unsupported_in({**self.unsupported, **settings})
        return self.overridden(fields_of(settings, owner) | {"unsupported": unsupported})

    def changes_from(self, other: "GenerationConfig | None") -> dict[str, Any]:
        """Returns the settings that differ from `other`'s or from the defaults, as JSON values."""
        before = vars(other or GenerationConfig(decoder_start_token_id=-1))
        return {
            name: value[0] if name.endswith("_id") and np.shape(value) == (1,) else value
            for name, value in vars(self).items()
            if value != before[name]
        }


def fields_of(settings: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Checks transformers' settings, and returns them in the types of `GenerationConfig`."""

    def number(key: str, value: Any, kind: type, low: float, high: float) -> Any:
        """Files that were edited by hand have numbers such as "64" and 64.0."""
        problem = f"{owner} has {key}={shown(value)}"
        with explained(problem):
            found = kind(float(value))
        described = "a whole number" if kind is int else "a number"
        require(
            found == float(value) and low <= found <= high,
            f"{problem}, which must be {described} from {low} to {high}",
        )
        return found

    def ids(key: str, value: Any) -> tuple[int, ...]:
        listed = value if isinstance(value, list | tuple) else [value]
        return tuple(number(key, token, *_TOKEN) for token in listed)

    fields = {key: value for key, value in settings.items() if key not in _OWN_FIELDS}
    for key, value in settings.items():
        if key in NUMBERS:
            fields[key] = number(key, value, *NUMBERS[key])
        elif key in _TOKEN_LISTS:
            fields[key] = ids(key, value)
        elif key == "decoder_start_token_id":
            fields[key] = next(iter(ids(key, value)), None)
    require(
        fields.get("early_stopping", False) in (True, False, "never"),
        f"the early_stopping of {owner} must be true, false or never",
    )
    if "bad_words_ids" in settings:
        with explained(f"the bad_words_ids of {owner} are not lists of ids"):
            words = [ids("bad_words_ids", word) for word in settings["bad_words_ids"]]
        fields["bad_words_ids"] = tuple(word for word in words if word)
    if "max_length" in fields:
        fields.setdefault("max_new_tokens", fields["max_length"] - 1)
    if "max_new_tokens" in fields:
        fields["max_new_tokens"] = min(fields["max_new_tokens"], MAX_NEW_TOKENS)
    if "min_length" in fields:
        fields.setdefault("min_new_tokens", max(fields["min_length"] - 1, 0))
    return fields


def not_applied(settings: Mapping[str, Any]) -> list[str]:
    """Returns, as `name=value`, each setting that we do not apply and that is not UNSUPPORTED."""
    return [
        f"{key}={value}"
        for key, value in sorted(settings.items())
        if not is_read(key) and value != NOT_APPLIED.get(key)
    ]


def is_read(setting: str) -> bool:
    return bool(_UNDERSTOOD.fullmatch(setting)) or setting in UNSUPPORTED
