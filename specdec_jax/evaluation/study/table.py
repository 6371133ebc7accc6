"""The paper's table: each way of decoding, by quality and speed."""

import copy
import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from specdec_jax.drafters.protocol import Drafter, checked_block_size
from specdec_jax.errors import require
from specdec_jax.evaluation.bench.system import System
from specdec_jax.evaluation.bench.timing import Ours, longest_first, machine, take_turns
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.evaluation.study.quality import score
from specdec_jax.files.examples import is_blank
from specdec_jax.files.stored import write_record
from specdec_jax.runtime.generator import Generator


@dataclasses.dataclass(frozen=True)
class Method:
    name: str  # greedy, beam, exact, relaxed, or own for the user's acceptance rule
    block_size: int | None = 0
    beta: int = 1
    tau: float = 0.0
    num_beams: int = 1
    tree_size: int | None = None

    def __str__(self) -> str:
        k = f"tree {self.tree_size}" if self.tree_size else f"k={self.block_size}"
        details = {
            "beam": self.num_beams,
            "exact": k,
            "own": k,
            "relaxed": f"{k} β={self.beta} τ={self.tau:g}",
        }
        return f"{self.name} {details.get(self.name, '')}".strip()


@dataclasses.dataclass(frozen=True)
class Outcome:
    method: Method
    batch_size: int
    scores: dict[str, float]
    tokens_per_step: float
    accepted_by_position: list[float]
    """The share of steps in which the first 1, 2, ... drafts were all accepted."""
    same_as_greedy: float
    seconds: float
    tokens_per_second: float
    latency: float
    """A source's mean seconds in a full batch."""
    over_greedy: float
    over_beam: float | None
    outputs: list[str] | None = None


@dataclasses.dataclass(frozen=True)
class Study:
    sources: int
    drafter: str
    signatures: dict[str, str]
    rows: list[Outcome]


def methods(drafter: Drafter | None, sweep: StudyOptions, own_rule: bool) -> Iterator[Method]:
    """Greedy decoding comes first."""
    yield Method("greedy")
    if sweep.num_beams > 1:
        yield Method("beam", num_beams=sweep.num_beams)
    if drafter is None:
        return
    chains = [checked_block_size(k, drafter.max_block_size) for k in sweep.block_size]
    shapes: list[Any] = [
        {"block_size": k} for k in chains or [drafter.block_size] * (not sweep.tree_size)
    ]
    for shape in shapes + [{"block_size": None, "tree_size": size} for size in sweep.tree_size]:
        yield Method("exact", **shape)
        if own_rule:
            yield Method("own", **shape)
        for beta, tau in itertools.product(sweep.beta, sweep.tau):
            if beta > 1:
                yield Method("relaxed", beta=beta, tau=tau, **shape)


def run_study(
    generator: Generator, rows_given: Sequence[tuple[str, Any]], sweep: StudyOptions
) -> Study:
    """Takes each source with its reference, or with None. Blank sources are left out."""
    pairs, options = (
        [pair for pair in rows_given if not is_blank(pair[0])][: sweep.limit],
        sweep.decoding,
    )
    require(pairs, "the input has no text to decode")
    unbeamed = dataclasses.replace(options, length_penalty=None, early_stopping=None)
    order = longest_first(generator, [source for source, _ in pairs], unbeamed)
    texts, references = ([pairs[index][side] for index in order] for side in (0, 1))
    engine, plain = generator.engine(options, texts), copy.copy(generator)
    plain.acceptance = None
    compared = list(dict.fromkeys(methods(engine.drafter, sweep, generator.acceptance is not None)))
    rows, signatures = [], {}
    for size in sweep.batch_size:
        systems: dict[Method, System] = {}
        for method in compared:
            changes = {name: value for name, value in vars(method).items() if name != "name"}
            own = dataclasses.replace(options, batch_size=size, **changes)
            systems[method] = Ours(generator if method.name == "own" else plain, own)
        with warnings.catch_warnings(action="ignore"):
            turns = {m: runs[0] for m, runs in take_turns(systems, texts, size, repeats=1).items()}
        ids = {m: [row for run in runs for row in run.ids] for m, runs in turns.items()}
        seconds = {m: sum(run.seconds for run in runs) for m, runs in turns.items()}
        beam = next((seconds[method] for method in compared if method.name == "beam"), None)
        for method, runs in turns.items():
            sources = (options.prefix + text for text in texts)
            outputs = list(map(generator.model.tokenizer.decode, ids[method], sources))
            scores = {} if references[0] is None else score(sweep.metric, outputs, references)
            signatures = {name: found.signature for name, found in scores.items()}
            tokens, steps = sum(map(len, ids[method])), sum(run.steps for run in runs)
            accepted = [count for run in runs for count in run.accepted]
            rows.append(
                Outcome(
                    method=method,
                    batch_size=size,
                    scores={name: found.value for name, found in scores.items()},
                    tokens_per_step=tokens / steps,
                    accepted_by_position=[
                        sum(count > place for count in accepted) / steps
                        for place in range(
                            max(accepted) if method.block_size is None else method.block_size
                        )
                    ],
                    same_as_greedy=statistics.fmean(
                        map(list.__eq__, ids[method], ids[compared[0]])
                    ),
                    seconds=seconds[method],
                    tokens_per_second=tokens / seconds[method],
                    latency=seconds[method] * min(size / len(texts), 1),
                    over_greedy=seconds[compared[0]] / seconds[method],
                    over_beam=beam and beam / seconds[method],
                    outputs=[outputs[i] for i in np.argsort(order)] if sweep.keep_outputs else None,
                )
            )
    return Study(len(texts), engine.name, signatures, rows)


def save_study(study: Study, sweep: StudyOptions, generator: Generator) -> None:
    if sweep.json:
        record = {"settings": vars(sweep), "machine": machine(generator.model.verifier.kernels)}
        write_record(sweep.json, 1, record | dataclasses.asdict(study))
    if sweep.plots:
        from specdec_jax.evaluation.study.plots import draw

        draw(study, sweep.plots)
