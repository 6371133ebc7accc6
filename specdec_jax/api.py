"""The Python interface: text in, results out."""

import dataclasses
import io
import json
import os
import pathlib
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from jax.sharding import Mesh

from specdec_jax.drafters.protocol import Drafter, Tree
from specdec_jax.errors import require
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.files.paths import is_remote
from specdec_jax.files.rows import Row, trimmed
from specdec_jax.functional.acceptance import Rule
from specdec_jax.options.checks import option_types, require_known, takes_options
from specdec_jax.options.decoding import DecodeOptions, HostOptions, LoadOptions, ScoreOptions
from specdec_jax.result import Result
from specdec_jax.runtime.generator import Generator
from specdec_jax.runtime.job import warn_of_capped
from specdec_jax.training import settings

__all__ = ["Result", "SpecDec", "Tree", "evaluate", "train"]

_DECODE_OPTIONS, _SCORE_OPTIONS = option_types(DecodeOptions), option_types(ScoreOptions)
_STUDY_OPTIONS = option_types(StudyOptions)
_TRAIN_OPTIONS = {"config": str} | {
    name: kind
    for config in settings.CONFIGS.values()
    for name, kind in option_types(config).items()
    if name not in option_types(HostOptions)
}


class SpecDec:
    """An encoder-decoder with a drafter. Make one with `from_pretrained`. Threads may share it."""

    def __init__(self, generator: Generator):
        self._generator = generator

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        drafter: str | os.PathLike[str] | Drafter | None = "auto",
        *,
        revision: str | None = None,
        dtype: str = "float32",
        quantize: Literal["int8"] | None = None,
        mesh: str | Mapping[str, int] | Mesh | None = None,
        threads: int | None = None,
        acceptance: Rule | None = None,
    ) -> "SpecDec":
        """Loads a checkpoint by hub id or from a folder.

        `drafter` is "auto", "none", "copy", the folder or hub id of a trained drafter or of a
        smaller model, or your own.
        `revision` is a branch, tag or commit on the hub.
        `dtype` is "float32" or "bfloat16".
        `mesh` is "data=4,model=2", the same as a dictionary, or a JAX mesh with those two axes.
        `threads` limits the CPU threads of the whole process.
        `acceptance` is your own rule for which drafts pass, in the place of exact mode's.
        """
        given = None
        if isinstance(mesh, Mesh):
            require(mesh.axis_names == ("data", "model"), "a mesh's axes must be data and model")
            given, mesh = Mesh(mesh.devices, mesh.axis_names), None
        elif isinstance(mesh, Mapping):
            mesh = ",".join(f"{name}={size}" for name, size in mesh.items())
        options = LoadOptions(
            revision=revision, dtype=dtype, quantize=quantize, mesh=mesh, threads=threads
        )
        chosen = "none" if drafter is None else drafter
        return cls(Generator.load(os.fspath(model), chosen, options, given, acceptance))

    @takes_options(_DECODE_OPTIONS)
    def generate(self, texts: str | Iterable[str], **options: Any) -> list[Result]:
        """One result for each text, in order.

        The options are the flags of `specdec decode`. `target_prefix` may also be a list, with one
        for each text. The lines of a file are read as the command reads them, without the spaces at
        their ends.
        """
        given, rows = _checked(options, _DECODE_OPTIONS), _rows(texts, "texts")
        if isinstance(given.get("target_prefix"), list | tuple):
            prefixes = [prefix or "" for prefix in given.pop("target_prefix")]
            rows = _with_targets(rows, prefixes, "target_prefix")
        chosen = DecodeOptions(**given)
        results = list(self._generator.job(chosen, rows).results(rows))
        warn_of_capped(sum(r.finish_reason == "length" for r in results), len(results), chosen)
        return results

    @takes_options(_DECODE_OPTIONS)
    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """The output for one text, in pieces as blocks are accepted. Joined, they are its text."""
        require(isinstance(text, str), f"stream takes one text, not {type(text).__name__}")
        chosen = DecodeOptions(**_checked(options, _DECODE_OPTIONS))
        return self._generator.stream(_row(text, "the text"), chosen)

    @takes_options(_SCORE_OPTIONS)
    def score(
        self,
        sources: str | Iterable[str],
        targets: str | Iterable[str],
        **options: Any,
    ) -> list[Result]:
        """A result for each target, with the `logprobs` of its ids and their sum, `score`."""
        rows = _with_targets(_rows(sources, "sources"), targets, "targets")
        chosen = DecodeOptions(**_checked(options, _SCORE_OPTIONS))
        return list(self._generator.scoring(chosen, rows).results(rows))


@takes_options(_TRAIN_OPTIONS)
def train(**flags: Any) -> Any:
    """Does what `specdec train` does, and gives the output folder's path.

    `input` may also be a list of texts, and so may a verifier's `target`.
    """
    started = time.monotonic()
    from specdec_jax.training import start

    given = {
        name: value for name, value in _checked(flags, _TRAIN_OPTIONS).items() if value is not None
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, field in (("input", "field"), ("target", "target_field")):
            if not isinstance(given.get(name, ""), str | os.PathLike):
                path, rows = pathlib.Path(folder, f"{name}.jsonl"), _rows(given[name], name)
                path.write_text("".join(f"{json.dumps({name: row})}\n" for row in rows))
                given |= {name: path, field: name}
        config = settings.from_keywords(given)
        print(start.run(config, started), file=sys.stderr)
    return config.output if is_remote(config.output) else pathlib.Path(config.output)


@takes_options(_STUDY_OPTIONS)
def evaluate(
    model: SpecDec,
    sources: Iterable[str],
    references: Iterable[str] | None = None,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Does what `specdec eval` does, with any drafter, and gives the rows of its table.

    Without references it measures speed and acceptance alone.
    """
    from specdec_jax.evaluation.study.table import run_study, save_study
    from specdec_jax.files.destinations import check_plots, check_report
    from specdec_jax.training.config_file import typed

    require(isinstance(model, SpecDec), "evaluate takes a model from SpecDec.from_pretrained")
    given = {
        name: value for name, value in _checked(flags, _STUDY_OPTIONS).items() if value is not None
    }
    sweep, rows = StudyOptions(**typed(StudyOptions, given)), _rows(sources, "sources")
    sweep.require_libraries(scored=references is not None)
    check_report(sweep.json)
    check_plots(sweep.plots)
    scored = rows if references is None else _with_targets(rows, references, "references")
    study = run_study(
        model._generator, [(a, b.target) for a, b in zip(rows, scored, strict=True)], sweep
    )
    save_study(study, sweep, model._generator)
    return [dataclasses.asdict(row) for row in study.rows]


def _row(text: str, place: str, is_line: bool = False) -> Row:
    require(isinstance(text, str), f"{place} is {type(text).__name__}, not text")
    return Row.of(trimmed(text) if is_line or text.endswith("\n") else text, place)


def _rows(texts: str | Iterable[str], name: str) -> list[Row]:
    given, lines = [texts] if isinstance(texts, str) else texts, isinstance(texts, io.TextIOBase)
    return [_row(text, f"{name}[{index}]", lines) for index, text in enumerate(given)]


def _with_targets(rows: list[Row], targets: str | Iterable[str], name: str) -> list[Row]:
    own = _rows(targets, name)
    require(len(own) == len(rows), f"there are {len(rows)} sources, and {name} has {len(own)}")
    return [Row.of(row, row.place, target=target) for row, target in zip(rows, own, strict=True)]


def _checked(given: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    require_known(given, known)
    return dict(given)
