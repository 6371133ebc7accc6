"""Times speculative decoding, our greedy decoding and the peers on the same text."""

import collections
import contextlib
import warnings

import jax

from specdec_jax.evaluation.bench.peers import PeerJob, start_peers
from specdec_jax.evaluation.bench.report import Report, figures, ratio
from specdec_jax.evaluation.bench.system import System
from specdec_jax.evaluation.bench.timing import (
    Ours,
    longest_first,
    machine,
    middle_turn,
    take_turns,
)
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.runtime.generator import Generator
from specdec_jax.runtime.pairing import Paired

# Between turns: the peers' OpenMP threads spin for up to 0.2 s, and would slow the next system.
_SETTLE_SECONDS = 0.25


def benchmark(
    generator: Generator, texts: list[str], options: DecodeOptions, repeats: int, peers: str | None
) -> Report:
    """`peers` is the type in which CTranslate2 is to compute, if the peers are to run."""
    loaded = generator.model
    ours: dict[str, System] = {
        "speculative": Ours(generator, options),
        "greedy": Ours(Generator(loaded, Paired("none", None)), options),
    }
    texts = [texts[index] for index in longest_first(generator, texts, options)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        others, batch = dict[str, System](), options.batch_size or 1
        if peers:
            job, sample = PeerJob.of(loaded, options), middle_turn(texts, batch)
            others = stack.enter_context(start_peers(job, peers == "int8", sample))
        systems, pause = ours | others, _SETTLE_SECONDS if peers else 0
        runs = take_turns(systems, texts, batch, repeats, pause)
        results = {name: figures(systems[name], runs[name], runs["greedy"][0]) for name in systems}

    pairs = [("speculative", "greedy"), *((name, peer) for name in ours for peer in others)]
    steps: collections.Counter[int] = collections.Counter()
    for drafts, count in generator.engine(options, texts).steps.items():
        steps[drafts.size] += count
    return Report(
        machine=machine(loaded.verifier.kernels),
        sources=len(texts),
        block_size=steps.most_common(1)[0][0],
        steps_by_block_size=dict(steps),
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(loaded.verifier)),
        systems=results,
        ratios=[ratio(results, *pair) for pair in pairs],
    )
