"""The lines that close `decode`: what was done, how fast, and what would help."""

import collections
from typing import TYPE_CHECKING, Any

from specdec_jax.files.examples import Example
from specdec_jax.result import Result

if TYPE_CHECKING:
    from specdec_jax.runtime.job import Job

_ROWS_TO_INSPECT = 1000  # This many first rows are checked for holding several sentences.
_LITTLE_GAIN = 1.15  # Fewer tokens per step than this hardly repay drafting.


class Summary:
    def __init__(self, args: Any, job: "Job"):
        self._args, self._job = args, job
        self._counts: collections.Counter[str] = collections.Counter()
        self._splitter = job.model.tokenizer.splitter(args.source_lang)
        self._earlier_compile_seconds = job.engine.programs.compile_seconds

    def add(self, example: Example, result: Result) -> None:
        counts, source = self._counts, str(example.source)
        counts.update([result.finish_reason, "rows"], tokens=len(result.ids))
        is_inspected = counts["rows"] <= _ROWS_TO_INSPECT and not self._args.split
        if is_inspected and self._translates(source):
            sentences, _ = self._splitter.split(source)
            if len(sentences) > 1:
                counts["documents"] += 1

    def text(self, seconds: float) -> str:
        args, counts, job, layout = self._args, self._counts, self._job, self._job.model.layout
        compiling = job.engine.programs.compile_seconds - self._earlier_compile_seconds
        tokens, seconds = counts["tokens"], seconds - compiling
        gain = job.acceptance.tokens_per_step
        used = [drafts for drafts, steps in job.scheduler.steps.most_common() if steps]
        drafted = any(drafts.size for drafts in used)
        sizes = f" at {' and '.join(map(str, used))}" if used and args.num_beams == 1 else ""
        mesh = f", mesh data={layout.data},model={layout.model}" if layout.mesh.size > 1 else ""
        lines = [
            f"{counts['rows']} rows, {tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} "
            f"tokens/s) and {compiling:.1f} s of compiling; "
            f"{gain:.2f} tokens per step{sizes}; {self._mode(drafted)}, "
            f"{args.quantize or args.dtype}, {job.model.kernels_name}{mesh}"
        ]
        if job.engine.drafter is not None and args.num_beams == 1:
            lines.append(str(job.choice))
        if counts["length"]:
            lines.append(
                f"{counts['length']} of {counts['rows']} outputs were cut at the cap; "
                "--max-new-tokens raises it"
            )
        if drafted and gain < _LITTLE_GAIN:
            lines.append(
                "the drafter gained little here; `specdec train --minutes 10` makes one from text "
                "like this, and --drafter also takes a smaller model with the same vocabulary"
            )
        if counts["documents"] * 5 >= min(counts["rows"], _ROWS_TO_INSPECT) > 0:
            lines.append(
                "rows hold several sentences, of which a translation model may drop some; "
                "--split sentences translates each by itself"
            )
        return "\n".join(lines)

    def _mode(self, drafted: bool) -> str:
        args, drafter = self._args, f"drafter {self._job.engine.drafter_name}"
        if args.num_beams > 1:
            return f"beam search of {args.num_beams}, which uses no drafter"
        if args.samples:
            return f"{drafter}, sampling"
        return f"{drafter}, {'relaxed' if args.beta > 1 and drafted else 'exact'} mode"

    def _translates(self, source: str) -> bool:
        """Returns whether the task is plainly translation."""
        is_asked = (
            self._job.encoder.text_of(Example(source, "")).lstrip().lower().startswith("translate ")
        )
        is_translator = self._job.model.tokenizer.kind.translates
        return is_asked or is_translator or bool(self._args.target_lang)
