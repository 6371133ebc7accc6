"""A checkpoint's generation config, with the user's options applied to it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec_jax.errors import explained, require, shown, warn
from specdec_jax.files.examples import TokenIds
from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.unsupported_settings import UNSUPPORTED, unsupported_in
from specdec_jax.options.decoding import MAX_COUNT, MAX_NEW_TOKENS, MAX_NGRAM_SIZE, TaskOptions
from specdec_jax.options.not_given import NotGiven
from specdec_jax.text.words import begins_with

# These are the numbers that we read, each with its type and its bounds.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_length": (int, 2, math.inf),  # This and min_length count the decoder's start token.
    "max_new_tokens": (int, 1, math.inf),
    "min_length": (int, -1, MAX_NEW_TOKENS),
    "min_new_tokens": (int, 0, MAX_NEW_TOKENS),
    "no_repeat_ngram_size": (int, 0, MAX_NGRAM_SIZE),
    "num_beams": (int, 0, math.inf),
    "top_k": (int, 0, MAX_COUNT),
    "repetition_penalty": (float, 0.001, 1000),
    "length_penalty": (float, -100, 100),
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
_NOT_APPLIED = {"max_time": None, "num_return_sequences": 1, "remove_invalid_values": False}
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
    # The folder of an unfinished `eval` is named by a digest of this class's repr.
    default_prefix: str = dataclasses.field(default="", repr=False)
    """The `prefix` of the model's config.json."""

    @property
    def task_prefixes(self) -> list[str]:
        prefixes = [self.default_prefix, *(task.get("prefix") for task in self.tasks.values())]
        return [prefix for prefix in prefixes if prefix and isinstance(prefix, str)]

    def prefix_for(self, options: TaskOptions, source: str | TokenIds = "") -> str:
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
        refused = _not_applied({**settings, "num_return_sequences": 1})
        require(not refused, f"{owner} has settings that cannot be applied: {', '.join(refused)}")
        if not settings:
            return self
        unsupported = unsupported_in({**self.unsupported, **settings})
        return self.overridden(_fields_of(settings, owner) | {"unsupported": unsupported})

    def changes_from(self, other: "GenerationConfig | None") -> dict[str, Any]:
        """Returns the settings that differ from `other`'s or from the defaults, as JSON values."""
        before = vars(other or GenerationConfig(decoder_start_token_id=-1))
        return {
            name: value[0] if name.endswith("_id") and np.shape(value) == (1,) else value
            for name, value in vars(self).items()
            if value != before[name]
        }


def stored_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns generation_config.json or, like transformers, the same settings of config.json."""
    settings = checkpoint.generation_config()
    stored = settings or checkpoint.config
    if not settings:
        names = {field.name for field in dataclasses.fields(GenerationConfig)}
        names |= {*_NUMBERS, *UNSUPPORTED, *_NOT_APPLIED, "bos_token_id"}
        settings = {key: stored[key] for key in stored if key in names and stored[key] is not None}
    # Early BART checkpoints have this spelling, which transformers no longer reads.
    if stored.get("force_bos_token_to_be_generated") and stored.get("forced_bos_token_id") is None:
        return settings | {"forced_bos_token_id": stored.get("bos_token_id")}
    return settings


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    stored = {key: value for key, value in stored_settings(checkpoint).items() if value is not None}
    start = stored.get("decoder_start_token_id", stored.get("bos_token_id"))
    require(start not in (None, []), f"{checkpoint.name} names no decoder_start_token_id")
    owner = f"the generation config of {checkpoint.name}"
    fields = _fields_of(stored | {"decoder_start_token_id": start}, owner)
    if ignored := _not_applied(stored):
        warn(f"these settings of {checkpoint.name} are not applied: {', '.join(ignored)}", 2)
    fields |= {"unsupported": unsupported_in(stored), "tasks": _tasks_of(checkpoint)}
    fields["default_prefix"] = _default_prefix(checkpoint, stored)
    return GenerationConfig(0).overridden(fields)


def _default_prefix(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    """Returns the checkpoint's prefix, unless it is only white space.

    BART's summarizers have one space there. It names no task, and would make our ids differ from
    those that transformers' tokenizer gives to `generate`.
    """
    prefix = checkpoint.config.get("prefix") or settings.get("prefix", "")
    require(
        isinstance(prefix, str),
        f"{checkpoint.name} has prefix={shown(prefix)} in its config, which must be text",
    )
    return prefix if prefix.strip() else ""


def _fields_of(settings: Mapping[str, Any], owner: str) -> dict[str, Any]:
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
        if key in _NUMBERS:
            fields[key] = number(key, value, *_NUMBERS[key])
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


def _not_applied(settings: Mapping[str, Any]) -> list[str]:
    """Returns, as `name=value`, each setting that we do not apply and that is not UNSUPPORTED."""
    return [
        f"{key}={value}"
        for key, value in sorted(settings.items())
        if not _is_read(key) and value != _NOT_APPLIED.get(key)
    ]


def _is_read(setting: str) -> bool:
    return bool(_UNDERSTOOD.fullmatch(setting)) or setting in UNSUPPORTED


def _tasks_of(checkpoint: Checkpoint) -> dict[str, Mapping[str, Any]]:
    tasks = checkpoint.config.get("task_specific_params")
    if not isinstance(tasks, dict):
        return {}
    # A task may repeat a setting of the model itself, as Pegasus's do with its number of positions.
    # The weights fix those, so they have no effect in transformers either.
    of_the_model = {key for key in checkpoint.config if not (_is_read(key) or key in _NOT_APPLIED)}
    return {
        name: {key: value for key, value in task.items() if key not in of_the_model}
        for name, task in tasks.items()
        if isinstance(task, dict)
    }
