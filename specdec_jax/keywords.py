"""The keywords of the Python interface, so that editors can complete and check them.

Each is the command's flag of the same name. A test holds these lists to the flags.
"""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypedDict, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
PathLike = str | os.PathLike[str]


class _Task(TypedDict, total=False):
    prefix: str
    source_lang: str | None
    target_lang: str | None
    truncate: bool
    max_source_tokens: int | None


class ScoreKeywords(_Task, total=False):
    batch_size: int | None


class _Rules(_Task, total=False):
    max_new_tokens: int | None
    min_new_tokens: int | None
    no_repeat_ngram_size: int | None
    repetition_penalty: float | None
    bad_words: Sequence[str]
    num_beams: int
    length_penalty: float | None
    early_stopping: Literal["full", "likely", "never"] | None


class GenerateKeywords(_Rules, total=False):
    batch_size: int | None
    block_size: int | None
    tree_size: int | None
    beta: int
    tau: float | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int
    num_return_sequences: int
    logprobs: bool
    target_prefix: str | Sequence[str | None] | None
    split: Literal["sentences"] | None
    keep_special_tokens: bool


class EvaluateKeywords(_Rules, total=False):
    metric: Literal["bleu", "rouge"]
    block_size: int | Sequence[int]
    tree_size: int | Sequence[int]
    beta: int | Sequence[int]
    tau: float | Sequence[float]
    batch_size: int | Sequence[int]
    limit: int | None
    keep_outputs: bool
    json: PathLike | None
    plots: PathLike | None


class TrainKeywords(_Task, total=False):
    model: PathLike
    revision: str
    output: PathLike
    input: PathLike | Iterable[str]
    field: str
    config: PathLike
    kind: Literal["attached", "independent", "verifier"]
    start_from: PathLike
    minutes: float
    steps: int
    seed: int
    # The data
    distilled: PathLike
    max_new_tokens: int
    num_beams: int
    length_penalty: float
    distill_batch_size: int
    distill_dtype: str
    states: Literal["auto", "stored", "recomputed"]
    target: PathLike | Iterable[str]
    target_field: str
    # The updates
    batch_tokens: int
    batch_size: int
    blocks: int
    accumulate: int
    dtype: str
    optimizer: Literal["muon", "adam"]
    learning_rate: float
    encoder_rate: float
    adam_beta2: float
    schedule: Literal["linear", "inverse-sqrt"]
    warmup: float
    dropout: float
    label_smoothing: float
    glancing: float
    glancing_end: float
    trains: Literal["all", "tree"]
    evaluations: int
    average: int
    checkpoint_seconds: float
    # The network
    block_size: int
    shortlist: int
    width: int
    depth: int
    encoder_depth: int
    head_depth: int
    tree_depth: int
    heads: int
    mlp_dim: int
    copying: Literal["enabled", "disabled"]
    norm: Literal["before", "after"]
    positions: int
    vocab_size: int
    # The devices
    mesh: str
    shard_weights: bool
    threads: int


def spelt_out(function: Function) -> Function:
    """Lists the keywords in the function's signature, where notebooks and `help` look for them."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    keywords = typing.get_type_hints(*typing.get_args(rest.annotation))
    listed = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=..., annotation=kind)
        for name, kind in keywords.items()
    ]
    function.__signature__ = signature.replace(parameters=[*named, *listed])  # type: ignore[attr-defined]
    return function
