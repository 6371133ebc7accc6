"""Times speculative decoding, our greedy decoding and the peers on the same text."""

import collections
import contextlib
import dataclasses
import warnings

import jax

from specdec_jax.evaluation.bench.peers import PeerJob, start_peers
from specdec_jax.evaluation.bench.report import Report, figures, ratio
from specdec_jax.evaluation.bench.system import System
from specdec_jax.evaluation.bench.timing import (
    MakeJob,
    Ours,
    longest_first,
    machine,
    middle_turn,
    take_turns,
)
from specdec_jax.files.examples import Example
from specdec_jax.inputs.sources import SourceEncoder
from specdec_jax.options.decoding import DecodeOptions

# The peers' OpenMP threads spin for up to 0.2 s after a turn, and would slow the next system.
_PAUSE_SECONDS = 0.25


def benchmark(
    make_job: MakeJob,
    examples: list[Example],
    options: DecodeOptions,
    repeats: int,
    peers: str | None,
) -> Report:
    """Times decoding or, if the examples have targets, scoring.

    `peers` is the type in which CTranslate2 is to compute, if the peers are to run.
    """
    options = dataclasses.replace(options, split=options.split or "none")
    scoring = examples[0].target is not None
    job = make_job(options, examples, scoring=scoring)  # This gives each warning, once.
    encoded = SourceEncoder(job.model, options).encode_all(examples)
    examples = [examples[index] for index in longest_first(encoded)]
    if scoring:
        ours = {"scoring": Ours(make_job, options, scoring=True)}
    elif options.num_beams > 1:
        ours = {"beam search": Ours(make_job, options)}
    else:
        undrafted = Ours(make_job, dataclasses.replace(options, block_size=0))
        ours = {"speculative": Ours(make_job, options), "greedy": undrafted}
    first, reference = next(iter(ours)), next(reversed(ours))

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        others, batch = dict[str, System](), options.batch_size or 1
        if peers:
            peer_job, sample = PeerJob.of(job.model, options), middle_turn(examples, batch)
            others = stack.enter_context(start_peers(peer_job, peers == "int8", sample))
        systems: dict[str, System] = {**ours, **others}
        runs = take_turns(systems, examples, batch, repeats, _PAUSE_SECONDS if peers else 0)
        results = {name: figures(systems[name], runs[name], runs[reference][0]) for name in systems}

    pairs = [(first, reference)] if first != reference else []
    pairs += [(name, peer) for name in ours for peer in others]
    steps: collections.Counter[int] = collections.Counter()
    for drafts, count in ours[first].steps.items():
        steps[drafts.size] += count
    return Report(
        machine=machine(job.model.kernels_name, job.model.layout),
        sources=len(examples),
        block_size=max(steps, key=steps.__getitem__, default=0),
        steps_by_block_size=dict(steps),
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(job.model.verifier)),
        systems=results,
        ratios=[ratio(results, *pair) for pair in pairs],
    )
