"""The options of loading and decoding, shared by the commands and the API. Imports no JAX."""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from specdec_jax.errors import flag, nearest, require, shown

MAX_BLOCK_SIZE = 256
MAX_NEW_TOKENS = 16_384
MAX_SOURCE_TOKENS = 32_768
MAX_BATCH_SIZE = 65_536
MAX_NGRAM_SIZE = 256
MAX_BEAMS = 1000
MAX_BAD_WORDS = 10_000
MAX_COUNT = 10**9  # for counts that cost no memory
_COLDEST = 1e-20  # a lower temperature is greedy decoding, and could round to 0 in float32
_DEFAULT_TAU = 1.0

# What transformers and CTranslate2 call our options.
_PEER_NAMES = {
    "num_beams": "beam_size",
    "temperature": "do_sample sampling_temperature",
    "top_k": "sampling_topk",
    "top_p": "sampling_topp",
    "max_new_tokens": "max_length max_decoding_length",
    "min_new_tokens": "min_length min_decoding_length",
    "max_source_tokens": "max_input_length",
    "truncate": "truncation",
    "batch_size": "max_batch_size",
    "block_size": "num_assistant_tokens prompt_lookup_num_tokens",
    "source_lang": "src_lang",
    "target_lang": "tgt_lang forced_bos_token_id",
    "logprobs": "return_scores output_scores",
    "num_return_sequences": "num_hypotheses",
    "bad_words": "bad_words_ids suppress_sequences",
    "keep_special_tokens": "skip_special_tokens",
    "threads": "intra_threads",
    "drafter": "assistant_model",
    "dtype": "compute_type torch_dtype",
}
OUR_NAMES = {theirs: ours for ours, names in _PEER_NAMES.items() for theirs in names.split()}


def suggestion(name: str, known: Iterable[str]) -> str:
    """For the message that refuses an unknown option."""
    known = list(known)
    if OUR_NAMES.get(name) in known:
        return f"ours is {OUR_NAMES[name]!r}"
    return f"the nearest is {nearest(name, known)!r}"


def check_range(options: object, name: str, low: float, high: float, *, whole: bool = True) -> None:
    """Checks that a numeric option is unset or from `low` to `high`, and makes it a plain number.

    A NumPy scalar would give the compiled program its own type.
    """
    value = getattr(options, name)
    if value is None and getattr(type(options), name) is None:  # it is optional and unset
        return
    kind = numbers.Integral if whole else numbers.Real
    require(
        isinstance(value, kind) and low <= value <= high,  # type: ignore[operator]
        f"{flag(name)} must be a {'whole ' * whole}number of at least {low:,} and at most "
        f"{high:,}, not {shown(value)}",
    )
    object.__setattr__(options, name, int(value) if whole else float(min(value, 1e30)))


def without_effect(options: object, needs: Mapping[str, tuple[object, str]]) -> list[str]:
    """Names the given options whose need is not met. `needs` holds (whether met, what it is)."""
    return [
        f"{flag(name)} has no effect without {what}"
        for name, (met, what) in needs.items()
        if not met and getattr(options, name, None) != getattr(type(options), name, None)
    ]


def check_dtype(dtype: str, name: str = "dtype") -> None:
    require(dtype != "float16", "models such as T5 overflow in float16; use bfloat16")
    require(
        dtype in ("float32", "bfloat16"), f"{flag(name)} must be float32 or bfloat16, not {dtype!r}"
    )


def mesh_sizes(text: str | None) -> dict[str, int]:
    """`data=4,model=2` as a dictionary. Either may be left out."""
    require(isinstance(text, str | None), f"--mesh takes the form data=4,model=2, not {text!r}")
    parts = [re.fullmatch(r"\s*(data|model)=([1-9]\d{0,5})\s*", p) for p in (text or "").split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    require(
        text is None or len(sizes) == len(parts),
        f"--mesh takes the form data=4,model=2, not {text!r}",
    )
    return sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    revision: str | None = None
    """A branch, tag or commit of the model on the hub."""
    dtype: str = "float32"
    """The type of the weights: float32 or bfloat16."""
    quantize: Literal["int8"] | None = None
    """Multiply in 8 bits, with a scale for each channel and position. The output may change."""
    mesh: str | None = None
    """As in data=4,model=2: rows go over `data`, the model over `model`. By default all `data`."""
    threads: int | None = None
    """The CPU threads that compute, for the whole process. By default one for each core."""

    def __post_init__(self) -> None:
        check_dtype(self.dtype)
        check_range(self, "threads", 1, 1024)
        require(self.quantize in (None, "int8"), f"--quantize must be int8, not {self.quantize!r}")
        mesh_sizes(self.mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions:
    distributed: bool = False
    """Run as one of many hosts, each given the same command. A TPU pod or Slurm needs no more."""
    coordinator: str | None = None
    """Elsewhere: the first host's ADDRESS:PORT."""
    num_processes: int | None = None
    """With --coordinator: the number of hosts."""
    process_id: int | None = None
    """With --coordinator: this host's number, from 0."""

    def __post_init__(self) -> None:
        check_range(self, "num_processes", 1, 100_000)
        check_range(self, "process_id", 0, (self.num_processes or 100_000) - 1)
        given = [
            part is not None for part in (self.coordinator, self.num_processes, self.process_id)
        ]
        require(
            not any(given) or (all(given) and self.distributed),
            "--coordinator, --num-processes and --process-id go together, with --distributed",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """What the model is asked to do with each source."""

    prefix: str = ""
    """Text to put before each source, such as "translate English to German: "."""
    source_lang: str | None = None
    """For a multilingual model: the sources' language, in its own code, such as eng_Latn."""
    target_lang: str | None = None
    """For a multilingual model: the language to write."""

    def __post_init__(self) -> None:
        for name in ("prefix", "source_lang", "target_lang"):
            value = getattr(self, name)
            unset = value is None and name != "prefix"
            require(unset or isinstance(value, str), f"{flag(name)} must be text, not {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LengthOptions:
    max_new_tokens: int | None = None
    """The cap on output tokens. By default the checkpoint's, or twice the source, at least 256."""
    truncate: bool = False
    """Cut a source that is over the limit, instead of refusing it."""
    max_source_tokens: int | None = None
    """Cut sources to this many tokens. The default limit is the model's positions; 8192 for T5."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", 1, MAX_NEW_TOKENS)
        check_range(self, "max_source_tokens", 3, MAX_SOURCE_TOKENS)
        require(
            self.truncate in (True, False), f"--truncate is on or off, not {shown(self.truncate)}"
        )

    @property
    def cuts_sources(self) -> bool:
        return self.truncate or self.max_source_tokens is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(TaskOptions):
    """Those of decoding's options that apply to scoring. `DecodeOptions` checks them."""

    batch_size: int | None = None
    """Pairs scored together. By default 8 a CPU, and 64 a chip."""
    truncate: bool = False
    """Cut a source that is over the limit, instead of refusing it."""
    max_source_tokens: int | None = None
    """Cut sources to this many tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleOptions(LengthOptions, TaskOptions):
    """Changes to the checkpoint's generation config."""

    min_new_tokens: int | None = None
    """Output tokens before the end token is allowed. By default the checkpoint's."""
    no_repeat_ngram_size: int | None = None
    """Never repeat a run of this many tokens; 0 allows it. By default the checkpoint's."""
    repetition_penalty: float | None = None
    """Above 1, lowers the scores of tokens already written. By default the checkpoint's."""
    length_penalty: float | None = None
    """Beam search divides a score by the length to this power. By default the checkpoint's."""
    early_stopping: Literal["full", "likely", "never"] | None = None
    """End a search when the beam is full, when no better output is likely, or when none can be."""
    bad_words: tuple[str, ...] = ()
    """Words or phrases that the output may not hold, as they are spelt here."""

    def __post_init__(self) -> None:
        TaskOptions.__post_init__(self)
        LengthOptions.__post_init__(self)
        words: Any = self.bad_words
        words = tuple(words) if isinstance(words, list | tuple | set) else (words,)
        require(
            all(isinstance(word, str) and word.strip() for word in words)
            and len(words) <= MAX_BAD_WORDS,
            f"--bad-words takes up to {MAX_BAD_WORDS:,} words or phrases, not {shown(words)}",
        )
        object.__setattr__(self, "bad_words", words)
        check_range(self, "min_new_tokens", 0, MAX_NEW_TOKENS)
        check_range(self, "no_repeat_ngram_size", 0, MAX_NGRAM_SIZE)
        check_range(self, "repetition_penalty", 0.001, 1000, whole=False)
        check_range(self, "length_penalty", -10, 10, whole=False)
        require(
            self.early_stopping in (None, "full", "likely", "never", True, False),
            f"--early-stopping must be full, likely or never, not {self.early_stopping!r}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeOptions(RuleOptions):
    batch_size: int | None = None
    """Sources decoded together. 1 gives the lowest latency. By default 8 a CPU, and 64 a chip."""
    block_size: int | None = None
    """k, the length of a chain of drafts. By default, drafts suit the device and the batch."""
    tree_size: int | None = None
    """Verify a tree of this many drafts in each step. --block-size then limits its depth."""
    beta: int = 1
    """Accept a draft among the model's best beta tokens. Above 1, the output is not greedy's."""
    tau: float | None = None
    """With beta above 1: how far a draft's log-probability may be below the best. By default 1."""
    num_beams: int = 1
    """Above 1, decode by beam search, which uses no drafter."""
    temperature: float | None = None
    """Sample at this temperature. 0 is greedy."""
    top_k: int | None = None
    """Sample among this many best tokens."""
    top_p: float | None = None
    """Sample among the fewest best tokens that have this much probability."""
    seed: int = 0
    """With the source and its row's number, decides what is sampled."""
    num_return_sequences: int = 1
    """Give this many of the best beams, or this many samples, as `alternatives`."""
    logprobs: bool = False
    """Give the model's log-probability of each token, and their sum as `score`."""
    target_prefix: str | None = None
    """Text that each output starts with."""
    split: Literal["sentences"] | None = None
    """Decode each sentence of a row by itself, and join them again. Translation models need it."""
    keep_special_tokens: bool = False
    """Leave tokens such as <extra_id_0> in the text. The end token is still left out."""

    def __post_init__(self) -> None:
        RuleOptions.__post_init__(self)
        check_range(self, "batch_size", 1, MAX_BATCH_SIZE)
        check_range(self, "block_size", 0, MAX_BLOCK_SIZE)
        check_range(self, "tree_size", 0, MAX_BLOCK_SIZE)
        check_range(self, "beta", 1, 1_000_000)
        check_range(self, "tau", 0, math.inf, whole=False)
        check_range(self, "num_beams", 1, MAX_BEAMS)
        check_range(self, "temperature", 0, 1000, whole=False)
        check_range(self, "top_k", 1, 1_000_000)
        check_range(self, "top_p", 1e-6, 1, whole=False)
        check_range(self, "seed", 0, 2**32 - 1)
        check_range(self, "num_return_sequences", 1, MAX_BEAMS)
        require(
            self.samples or self.num_return_sequences <= self.num_beams,
            f"--num-return-sequences {self.num_return_sequences} needs as many --num-beams, or a "
            "--temperature to sample at",
        )
        for name in ("logprobs", "keep_special_tokens"):
            value = getattr(self, name)
            require(value in (True, False), f"{flag(name)} is on or off, not {shown(value)}")
        require(
            self.split in (None, "sentences"), f"--split takes sentences, not {shown(self.split)}"
        )
        require(
            isinstance(self.target_prefix, str | None),
            f"--target-prefix must be text, not {shown(self.target_prefix)}",
        )
        modes = {"--beta": self.beta > 1, "--num-beams": self.num_beams > 1}
        asked = [name for name, on in (modes | {"sampling": self.samples}).items() if on]
        require(len(asked) < 2, f"{' and '.join(asked)} do not go together; choose one")

    @property
    def samples(self) -> bool:
        cold = self.temperature is not None and self.temperature < _COLDEST
        return not cold and any((self.temperature, self.top_k, self.top_p))

    @property
    def tolerance(self) -> float:
        return _DEFAULT_TAU if self.tau is None else self.tau

    def unused(self, drafting: bool) -> list[str]:
        """A sentence for each option that was given and has no effect."""
        beams, drafting = self.num_beams > 1, drafting and self.num_beams == 1
        needs = {
            "block_size": (drafting or not self.block_size, "a drafter in use"),
            "tree_size": (drafting or not self.tree_size, "a drafter in use"),
            "beta": (drafting and 0 not in (self.block_size, self.tree_size), "drafts"),
            "tau": (self.beta > 1, "--beta above 1"),
            "length_penalty": (beams, "--num-beams above 1"),
            "early_stopping": (beams, "--num-beams above 1"),
            "top_k": (self.samples, "a --temperature above 0"),
            "top_p": (self.samples, "a --temperature above 0"),
            "seed": (self.samples, "--temperature, --top-k or --top-p"),
        }
        return without_effect(self, needs)
