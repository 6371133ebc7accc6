"""The paper's table: each way of decoding, by quality and speed."""

import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specdec_jax.drafters.protocol import Drafter, checked_block_size
from specdec_jax.errors import require
from specdec_jax.evaluation.bench.system import Run, System
from specdec_jax.evaluation.bench.timing import MakeJob, Ours, longest_first, machine, take_turns
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.evaluation.study.outcomes import Method, Outcome, Study
from specdec_jax.evaluation.study.quality import score
from specdec_jax.files.destinations import REPORT_VERSION, label_of
from specdec_jax.files.examples import Example
from specdec_jax.files.job_input import checksum_of_example
from specdec_jax.files.stored import write_record
from specdec_jax.runtime.pretrained import Pretrained


def methods(drafter: Drafter | None, sweep: StudyOptions, own_rule: bool) -> Iterator[Method]:
    """Greedy decoding comes first."""
    yield Method("greedy")
    if sweep.num_beams > 1:
        yield Method("beam", num_beams=sweep.num_beams)
    if drafter is None:
        return
    chains = [checked_block_size(k, drafter.max_block_size) for k in sweep.block_size]
    if not (chains or sweep.tree_size):
        chains = [drafter.block_size]
    shapes: list[Any] = [{"block_size": k} for k in chains]
    for shape in shapes + [{"block_size": None, "tree_size": size} for size in sweep.tree_size]:
        yield Method("exact", **shape)
        if own_rule:
            yield Method("own", **shape)
        for beta, tau in itertools.product(sweep.beta, sweep.tau):
            if beta > 1:
                yield Method("relaxed", beta=beta, tau=tau, **shape)


def run_study(
    make_job: MakeJob,
    examples: Sequence[Example],
    sweep: StudyOptions,
    make_job_with_own_rule: MakeJob | None = None,
) -> Study:
    """Measures each method. The examples' targets are the references. Blank ones are left out."""
    kept = [example for example in examples if not example.is_blank][: sweep.limit]
    require(kept, "the input has no text to decode")
    sources, options = [dataclasses.replace(each, target=None) for each in kept], sweep.decoding
    # Making a job gives each warning once. The settings of beams have an effect in a later one.
    job = make_job(dataclasses.replace(options, length_penalty=None, early_stopping=None), sources)
    order = longest_first(job, sources)
    sources = [sources[index] for index in order]
    references = [str(kept[index].target) for index in order] if kept[0].target is not None else []
    has_own_rule = make_job_with_own_rule is not None
    compared = list(dict.fromkeys(methods(job.engine.drafter, sweep, has_own_rule)))

    rows, signatures = [], {}
    for size in sweep.batch_size:
        systems: dict[Method, System] = {}
        for method in compared:
            changes = {name: value for name, value in vars(method).items() if name != "name"}
            maker = make_job_with_own_rule if method.name == "own" else make_job
            assert maker is not None
            systems[method] = Ours(maker, dataclasses.replace(options, batch_size=size, **changes))
        with warnings.catch_warnings(action="ignore"):
            turns = {
                m: runs[0] for m, runs in take_turns(systems, sources, size, repeats=1).items()
            }
        ids = {m: [row for run in runs for row in run.ids] for m, runs in turns.items()}
        seconds = {m: sum(run.seconds for run in runs) for m, runs in turns.items()}
        greedy = compared[0]
        beam = next((seconds[method] for method in compared if method.name == "beam"), None)
        for method, runs in turns.items():
            texts = map(job.encoder.text_of, sources)
            outputs = list(map(job.model.tokenizer.decode, ids[method], texts))
            scores = score(sweep.metric, outputs, references) if references else {}
            signatures = {name: found.signature for name, found in scores.items()}
            tokens, steps = sum(map(len, ids[method])), sum(run.steps for run in runs)
            rows.append(
                Outcome(
                    method=method,
                    batch_size=size,
                    scores={name: found.value for name, found in scores.items()},
                    tokens_per_step=tokens / steps,
                    accepted_by_position=_accepted_by_position(method, runs),
                    same_as_greedy=statistics.fmean(map(list.__eq__, ids[method], ids[greedy])),
                    seconds=seconds[method],
                    tokens_per_second=tokens / seconds[method],
                    latency=seconds[method] * min(size / len(sources), 1),
                    over_greedy=seconds[greedy] / seconds[method],
                    over_beam=beam and beam / seconds[method],
                    outputs=[outputs[i] for i in np.argsort(order)] if sweep.keep_outputs else None,
                )
            )
    described = machine(job.model.kernels_name, job.model.layout)
    return Study(len(sources), job.engine.drafter_name, described, signatures, rows)


def _accepted_by_position(method: Method, runs: list[Run]) -> list[float]:
    accepted = [count for run in runs for count in run.accepted]
    steps = sum(run.steps for run in runs)
    deepest = max(accepted) if method.block_size is None else method.block_size
    return [sum(count > place for count in accepted) / steps for place in range(deepest)]


def subject_of(
    model: Pretrained, drafter: str, rule: object, examples: Sequence[Example]
) -> dict[str, Any]:
    """Describes what a Python call measured. For the command, its flags do that."""
    checksum = 0
    for example in examples:
        checksum = checksum_of_example(example, checksum)
    return {
        "model": f"{model.name}, weights {model.identity.digest}",
        "weight_types": sorted({str(leaf.dtype) for leaf in jax.tree.leaves(model.verifier)}),
        "drafter": drafter,
        "acceptance": type(rule).__name__ if rule else None,
        "input": f"{len(examples)} rows with the checksum {checksum:08x}",
    }


def save_study(study: Study, settings: dict[str, Any]) -> None:
    if settings["json"]:
        record = {"settings": settings} | dataclasses.asdict(study)
        write_record(settings["json"], REPORT_VERSION, record)
    if settings["plots"]:
        from specdec_jax.evaluation.study.plots import draw

        draw(study.rows, settings["plots"], label_of(settings))
