"""CTranslate2 and transformers, given the same sources and rules as we are.

Each runs in a process of its own that never imports JAX, so that its memory and its threads
are its own.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec_jax.errors import explained, require
from specdec_jax.evaluation.bench.system import Run, System, peak_resident_bytes
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.text.tokenizer import Tokenizer
from specdec_jax.text.vocabulary import Frame

if TYPE_CHECKING:
    from specdec_jax.runtime.pretrained import Pretrained

Batch = list[list[int]]
Decode = Callable[[list[Batch]], Batch]  # batches of source ids -> all their output ids
Threads = tuple[int, int]  # CTranslate2's `inter_threads` and `intra_threads`


@dataclasses.dataclass(frozen=True)
class PeerJob:
    model: str
    revision: str | None
    tokenizer: Tokenizer
    prefix: str
    frame: Frame
    source_limit: int
    batch_size: int
    rules: dict[str, Any]  # the fields of Rules
    caps: list[int]  # by the source's length

    def cap(self, sources: Batch) -> int:
        return self.caps[max(map(len, sources))]

    @classmethod
    def of(cls, model: "Pretrained", options: DecodeOptions) -> "PeerJob":
        from specdec_jax.models.importers.checkpoint import Checkpoint
        from specdec_jax.models.importers.repository import Repository
        from specdec_jax.runtime.pretrained import source_limit

        require(
            Checkpoint(model.name).adapter is None,
            "--peers needs a whole checkpoint, and not an adapter; merge it with peft first",
        )
        repository, rules = Repository(model.name), model.policy(options).rules
        limit = source_limit(model.config, options)
        return cls(
            model=repository.id,
            revision=repository.revision,
            tokenizer=model.tokenizer,
            prefix=options.prefix,
            frame=model.tokenizer.frame(options),
            source_limit=limit,
            batch_size=options.batch_size or 1,
            rules=vars(rules),
            caps=list(map(rules.cap, range(limit + 1))),
        )


@contextlib.contextmanager
def start_peers(job: PeerJob, int8: bool, sample: list[str]) -> Iterator[dict[str, System]]:
    """CTranslate2 runs in our type and in int8, each with its best threads for the `sample`."""
    types = {"ctranslate2": "int8" if int8 else "float32"}
    types |= {} if int8 else {"ctranslate2-int8": "int8"}
    with contextlib.ExitStack() as stack:
        folder, peers = stack.enter_context(tempfile.TemporaryDirectory()), dict[str, System]()
        # Converting and trying threads have a process apart, or they would count as its memory.
        with explained(f"CTranslate2 cannot load {job.model}"), _process() as helper:
            helper.submit(_convert, job, folder).result()
            for name, dtype in types.items():
                threads = helper.submit(_best_threads, job, folder, dtype, sample).result()
                peers[name] = peer = _Peer(stack.enter_context(_process()), threads)
                peer.process.submit(_load, _ctranslate2, job, folder, dtype, threads).result()
        with explained(f"transformers cannot load {job.model}"):
            peers["transformers"] = peer = _Peer(stack.enter_context(_process()))
            peer.process.submit(_load, _transformers, job).result()
        yield peers


def random_step_seconds(config: dict[str, Any], source: int, steps: int, repeats: int) -> float:
    """transformers' greedy step at batch 1, for a model of this config with random weights."""
    with explained("transformers failed"), _process() as process:
        return process.submit(_random_step_seconds, config, source, steps, repeats).result()


def _process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@dataclasses.dataclass(frozen=True)
class _Peer:
    process: concurrent.futures.Executor
    threads: Threads | None = None

    def run(self, texts: list[str]) -> Run:
        with explained("a peer failed"):
            return self.process.submit(_run, texts).result()

    def peak_bytes(self) -> int:
        return self.process.submit(peak_resident_bytes).result()

    def compile_seconds(self) -> None:
        return None


# What follows runs in the peers' processes.

_loaded: tuple[PeerJob, Decode]


def _load(peer: Callable[..., Decode], job: PeerJob, *args: Any) -> None:
    global _loaded
    _loaded = job, peer(job, *args)


def _run(texts: list[str]) -> Run:
    job, decode = _loaded
    began, size = time.perf_counter(), job.batch_size
    encode = functools.partial(job.tokenizer.encode_source, limit=job.source_limit, frame=job.frame)
    sources = [encode(job.prefix + text).ids for text in texts]
    batches = [sources[first : first + size] for first in range(0, len(sources), size)]
    outputs = [_until_end(row, job) for row in decode(batches)]
    for row in outputs:
        job.tokenizer.decode(row)
    return Run(outputs, sum(map(len, outputs)), time.perf_counter() - began, None)


def _quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _convert(job: PeerJob, folder: str) -> None:
    import ctranslate2

    _quiet_transformers()
    converter = ctranslate2.converters.TransformersConverter(job.model, revision=job.revision)
    converter.convert(folder, force=True)


def _best_threads(job: PeerJob, folder: str, dtype: str, sample: list[str]) -> Threads:
    """It tries all the cores and half of them, since two may be threads of one physical core.

    Each of `inter_threads` decodes a batch of its own. Batch 1 means one source at a time.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    totals = {cores or 1, max((cores or 1) // 2, 1)}
    batches = -(-len(sample) // job.batch_size) if job.batch_size > 1 else 1

    def seconds(threads: Threads) -> float:
        _load(_ctranslate2, job, folder, dtype, threads)
        return min(_run(sample).seconds for _ in range(2))

    inters = [2**power for power in range(batches.bit_length())]
    return min(((n, total // n) for total in totals for n in inters if n <= total), key=seconds)


def _ctranslate2(job: PeerJob, folder: str, dtype: str, threads: Threads) -> Decode:
    import ctranslate2

    translator = ctranslate2.Translator(
        folder, "auto", compute_type=dtype, inter_threads=threads[0], intra_threads=threads[1]
    )
    pieces = json.loads(Path(folder, "shared_vocabulary.json").read_bytes())
    ids = {piece: index for index, piece in enumerate(pieces)}
    rules = job.rules
    # It cannot force a last token, so it stops one short and we add that token.
    last = list(rules["forced_last"][:1])
    # For mBART-cc25 it has no start token, and takes the language from the target's prefix.
    startless = json.loads(Path(folder, "config.json").read_bytes())["decoder_start_token"] is None
    start = [rules["start_token"]] * startless
    first = [pieces[token] for token in [*start, *rules["forced_first"][:1]]]
    # It has dropped opus-mt's last token, <pad>, so that token needs no ban.
    banned = [[pieces[token]] for token in rules["suppressed"] if token < len(pieces)]

    def submit(sources: Batch) -> list[Any]:
        cap = job.cap(sources) - len(last)
        return translator.translate_batch(
            [[pieces[token] for token in source] for source in sources],
            target_prefix=[first] * len(sources) if first else None,
            beam_size=1,
            max_input_length=0,
            max_decoding_length=max(cap, 1),
            min_decoding_length=min(rules["min_new_tokens"], cap),
            no_repeat_ngram_size=rules["no_repeat_ngram_size"],
            repetition_penalty=rules["repetition_penalty"],
            suppress_sequences=banned or None,
            return_end_token=True,
            asynchronous=True,
        )

    def decode(batches: list[Batch]) -> Batch:
        awaited = [row for batch in batches for row in submit(batch)]
        return [[ids[piece] for piece in row.result().hypotheses[0]] + last for row in awaited]

    return decode


def _transformers(job: PeerJob) -> Decode:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = _quiet_transformers().AutoModelForSeq2SeqLM
    model = loader.from_pretrained(job.model, revision=job.revision, dtype=torch.float32).to(device)
    names = ("min_new_tokens", "no_repeat_ngram_size", "repetition_penalty")
    settings = {name: job.rules[name] for name in names} | {"num_beams": 1, "do_sample": False}
    settings["decoder_start_token_id"] = job.rules["start_token"]
    settings["forced_bos_token_id"] = next(iter(job.rules["forced_first"]), None)

    @torch.inference_mode()
    def decode(sources: Batch) -> Batch:
        rows = [torch.tensor(source, device=device) for source in sources]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_value=-1)
        mask, cap = (ids >= 0).long(), job.cap(sources)
        outputs = model.generate(ids.clamp(0), attention_mask=mask, max_new_tokens=cap, **settings)
        return outputs[:, 1:].tolist()

    return lambda batches: [row for batch in batches for row in decode(batch)]


def _random_step_seconds(config: dict[str, Any], source: int, steps: int, repeats: int) -> float:
    import torch

    transformers, device = _quiet_transformers(), "cuda" if torch.cuda.is_available() else "cpu"
    shape = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForSeq2SeqLM.from_config(shape).to(device).eval()
    ids = torch.randint(2, shape.vocab_size, (1, source), device=device)

    def seconds(count: int) -> float:
        began = time.perf_counter()
        model.generate(ids, num_beams=1, min_new_tokens=count, max_new_tokens=count).tolist()
        return time.perf_counter() - began

    seconds(1)
    return statistics.median((seconds(steps + 1) - seconds(1)) / steps for _ in range(repeats))


def _until_end(row: list[int], job: PeerJob) -> list[int]:
    ends = (index + 1 for index, token in enumerate(row) if token in job.rules["end_tokens"])
    return row[: next(ends, len(row))]
