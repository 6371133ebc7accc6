"""The paper's table: each way of decoding, by quality and speed."""

import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from specdec_jax.drafters.protocol import Drafter, checked_block_size
from specdec_jax.evaluation.bench.system import System
from specdec_jax.evaluation.bench.timing import Ours, longest_first, take_turns
from specdec_jax.evaluation.study.quality import score
from specdec_jax.generator import Generator
from specdec_jax.options import DecodeOptions


@dataclasses.dataclass(frozen=True)
class Method:
    name: str  # greedy, beam, exact or relaxed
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


@dataclasses.dataclass(frozen=True)
class Study:
    sources: int
    signatures: dict[str, str]
    rows: list[Outcome]


def methods(
    drafter: Drafter | None,
    ks: Sequence[int],
    betas: Sequence[int],
    taus: Sequence[float],
    beams: int,
    trees: Sequence[int] = (),
) -> Iterator[Method]:
    yield Method("greedy")
    if beams > 1:
        yield Method("beam", num_beams=beams)
    if drafter is None:
        return
    chains = [checked_block_size(k, drafter.max_block_size) for k in ks]
    shapes: list[Any] = [{"block_size": k} for k in chains or [drafter.block_size] * (not trees)]
    for shape in shapes + [{"block_size": None, "tree_size": size} for size in trees]:
        yield Method("exact", **shape)
        for beta, tau in itertools.product(betas, taus):
            if beta > 1:
                yield Method("relaxed", beta=beta, tau=tau, **shape)


def run_study(
    generator: Generator,
    pairs: Sequence[tuple[str, str]],
    options: DecodeOptions,
    compared: Sequence[Method],
    batch_sizes: Sequence[int],
    metric: str,
) -> Study:
    """The first of `compared` is greedy."""
    unbeamed = dataclasses.replace(options, length_penalty=None, early_stopping=None)
    order = longest_first(generator, [source for source, _ in pairs], unbeamed)
    texts, references = ([pairs[index][side] for index in order] for side in (0, 1))
    rows, signatures = [], {}
    for size in batch_sizes:
        systems: dict[Method, System] = {}
        for method in compared:
            changes = {name: value for name, value in vars(method).items() if name != "name"}
            own = dataclasses.replace(options, batch_size=size, **changes)
            systems[method] = Ours(generator, own)
        with warnings.catch_warnings(action="ignore"):
            turns = {m: runs[0] for m, runs in take_turns(systems, texts, size, repeats=1).items()}
        ids = {m: [row for run in runs for row in run.ids] for m, runs in turns.items()}
        seconds = {m: sum(run.seconds for run in runs) for m, runs in turns.items()}
        beam = next((seconds[method] for method in compared if method.name == "beam"), None)
        for method, runs in turns.items():
            sources = (options.prefix + text for text in texts)
            outputs = list(map(generator.model.tokenizer.decode, ids[method], sources))
            scores = score(metric, outputs, references)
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
                )
            )
    return Study(len(texts), signatures, rows)
