"""The paper's table: each way of decoding, by quality and speed."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specdec_jax import __version__
from specdec_jax.engine import hosts
from specdec_jax.errors import require
from specdec_jax.evaluation.bench.system import Run
from specdec_jax.evaluation.bench.timing import longest_first, machine, take_turns
from specdec_jax.evaluation.study.journal import Journal
from specdec_jax.evaluation.study.methods import Contender, Lineup
from specdec_jax.evaluation.study.migrations import earlier_identity
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.evaluation.study.outcomes import Method, Outcome, Provenance, Study
from specdec_jax.evaluation.study.quality import Bleu, Metrics, Rouge, Texts
from specdec_jax.files.destinations import REPORT_VERSION, label_of
from specdec_jax.files.examples import Example
from specdec_jax.files.job_input import exact_checksum
from specdec_jax.files.paths import Path, absolute, cache_folder, is_stream
from specdec_jax.files.stored import write_record
from specdec_jax.inputs.sources import SourceEncoder
from specdec_jax.job.description import describe
from specdec_jax.job.progress import say

Passes = list[list[Run]]  # For each timed pass over the sources, it has the run of each turn.


def run_study(
    contenders: Sequence[Contender],
    examples: Sequence[Example],
    references: Sequence[Sequence[str]],
    sweep: StudyOptions,
    settings: dict[str, Any],
    resumable: bool = True,
    show: Callable[[Study], object] = lambda study: None,
) -> Study:
    """Measures each method, shows the study, and saves the report and plots that were asked for.

    Args:
        contenders: The model with each drafter.
        examples: The sources. Blank ones are left out.
        references: Any number of lists, each with a right output for every example.
        sweep: What to compare.
        settings: What the report says that the user asked for.
        resumable: Whether the provenance identifies all the weights and code that are measured.
        show: The first host calls this before saving, so a failed write loses no figures.
    """
    numbers = [n for n, example in enumerate(examples) if not example.is_blank][: sweep.limit]
    require(numbers, "the input has no text to decode")
    sources = [examples[number] for number in numbers]
    kept_references = [tuple(texts[number] for number in numbers) for texts in references]
    lineup = Lineup(contenders, sources, sweep)
    encoded = list(SourceEncoder(lineup.job.model, lineup.job.options).encode_all(sources))
    provenance = _provenance(lineup, [source.truncated for source in encoded], len(references))
    journal = _journal(lineup, provenance, sources, sweep) if resumable else None
    if journal:
        say(f"going on from {len(journal)} timed runs of an interrupted study")

    order = longest_first(encoded)
    timed = [sources[index] for index in order]
    metrics = _metrics(kept_references, sweep) if references else None
    rows, signatures = [], {}
    for size in dict.fromkeys(sweep.batch_size):
        with warnings.catch_warnings(action="ignore"):
            systems = lineup.systems(size)
            passes = take_turns(systems, timed, size, sweep.repeats, kept=journal)
        ids = {method: _ids_in_order(runs[0], order) for method, runs in passes.items()}
        texts = {method: _texts(lineup, sources, outputs) for method, outputs in ids.items()}
        for method in passes:
            row = _outcome(method, size, passes, ids, texts, metrics)
            outputs = list(texts[method]) if sweep.keep_outputs else None
            rows.append(dataclasses.replace(row, outputs=outputs))
        if metrics is not None:
            scores = metrics.scores(texts[Method("greedy")])
            signatures = {name: score.signature for name, score in scores.items()}

    study = Study(provenance, signatures, rows)
    if hosts.is_first():
        show(study)
        _save(study, settings)
    if journal is not None:
        journal.delete()
    return study


def checksum_of(examples: Sequence[Example]) -> str:
    checksum = 0
    for example in examples:
        checksum = exact_checksum(example, checksum)
    return f"{checksum:08x}"


def _metrics(references: list[Texts], sweep: StudyOptions) -> Metrics:
    if sweep.metric == "rouge":
        return Rouge(references)
    return Bleu(references, sweep.bleu_tokenizer, sweep.target_lang)


def _provenance(lineup: Lineup, truncated: list[bool], references: int) -> Provenance:
    model = lineup.job.model
    return Provenance(
        version=__version__,
        model={"name": model.name, "commit": model.commit, "weights": model.identity.digest},
        drafters=lineup.origins,
        machine=machine(model.kernels_name, model.layout),
        sources=len(truncated),
        truncated_sources=sum(truncated),
        references=references,
    )


def _journal(
    lineup: Lineup, provenance: Provenance, sources: list[Example], sweep: StudyOptions
) -> Journal | None:
    """Opens the journal beside the report, or else in the cache folder.

    Times from two machines cannot be compared, so the machine is part of a journal's identity.
    """
    if None in provenance.drafters.values():  # A user's drafter may have changed since.
        return None
    model, report = lineup.job.model, sweep.json
    checksum = checksum_of(sources)
    identity = describe(lineup.job) | {
        "beams": [sweep.length_penalty, sweep.early_stopping],
        "provenance": dataclasses.asdict(dataclasses.replace(provenance, references=0)),
        "mesh": [model.layout.data, model.layout.model],
        "input": checksum,
    }
    earlier = earlier_identity(model, sweep.decoding, provenance, checksum)
    parent: Path = absolute(report).parent if report and not is_stream(report) else cache_folder()
    return Journal(parent, identity, earlier)


def _ids_in_order(runs: list[Run], order: list[int]) -> list[list[int]]:
    """Returns the outputs of one pass in the input's order."""
    outputs = [ids for run in runs for ids in run.ids]
    return [outputs[index] for index in np.argsort(order)]


def _texts(lineup: Lineup, sources: list[Example], outputs: list[list[int]]) -> Texts:
    job = lineup.job
    decode = functools.partial(job.model.tokenizer.decode, bad_words=job.options.bad_words)
    return tuple(map(decode, outputs, map(job.processor.text_of, sources)))


def _outcome(
    method: Method,
    batch_size: int,
    passes: dict[Method, Passes],
    ids: dict[Method, list[list[int]]],
    texts: dict[Method, Texts],
    metrics: Metrics | None,
) -> Outcome:
    def seconds_by_pass(method: Method) -> list[float]:
        return [sum(run.seconds for run in runs) for runs in passes[method]]

    def speed_over(baseline: Method) -> float:
        pairs = zip(seconds_by_pass(baseline), seconds_by_pass(method), strict=True)
        return statistics.median(theirs / measured for theirs, measured in pairs)

    baselines = {other.name: other for other in passes if other.name in ("greedy", "beam")}
    scores, p_values = {}, {}
    if metrics is not None:
        scores = metrics.scores(texts[method])
        for name, baseline in baselines.items():
            p_values[name] = metrics.p_values(texts[method], texts[baseline])
    first_pass, outputs = passes[method][0], ids[method]
    tokens, seconds = sum(map(len, outputs)), statistics.median(seconds_by_pass(method))
    steps = sum(run.steps for run in first_pass)
    same = [
        measured == greedy
        for measured, greedy in zip(outputs, ids[baselines["greedy"]], strict=True)
    ]
    return Outcome(
        method=method,
        batch_size=batch_size,
        scores={name: score.value for name, score in scores.items()},
        margins={name: score.margin for name, score in scores.items()},
        p_values=p_values,
        mean_length=tokens / len(outputs),
        tokens_per_step=None if method.name == "beam" else tokens / steps,
        accepted_by_position=_accepted_by_position(method, first_pass),
        same_as_greedy=statistics.fmean(same),
        seconds_by_pass=seconds_by_pass(method),
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        latency=seconds * min(batch_size / len(outputs), 1),
        over_greedy=speed_over(baselines["greedy"]),
        over_beam=speed_over(baselines["beam"]) if "beam" in baselines else None,
    )


def _accepted_by_position(method: Method, runs: list[Run]) -> list[float]:
    accepted = [count for run in runs for count in run.accepted]
    steps = sum(run.steps for run in runs)
    deepest = max(accepted) if method.block_size is None else method.block_size
    return [sum(count > place for count in accepted) / steps for place in range(deepest)]


def _save(study: Study, settings: dict[str, Any]) -> None:
    if settings["json"]:
        parts = dataclasses.asdict(study)
        record = {"settings": settings, **parts.pop("provenance"), **parts}
        write_record(settings["json"], REPORT_VERSION, record)
    if settings["plots"]:
        from specdec_jax.evaluation.study.plots import draw

        draw(study, settings["plots"], label_of(settings))
