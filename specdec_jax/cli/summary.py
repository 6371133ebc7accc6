"""The lines that close `decode`: what was done, how fast, and what would help."""

import collections
from typing import TYPE_CHECKING, Any

from specdec_jax.result import Result
from specdec_jax.text.sentences import sentences_of

if TYPE_CHECKING:
    from specdec_jax.runtime.job import DecodeJob
    from specdec_jax.runtime.pretrained import Pretrained

_LOOKED_AT = 1000  # the first rows, for whether they hold several sentences
_LITTLE_GAIN = 1.15  # tokens per step


class Summary:
    def __init__(self, args: Any, model: "Pretrained", job: "DecodeJob"):
        self._args, self._model, self._job = args, model, job
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, source: str, result: Result) -> None:
        counts, args = self._counts, self._args
        counts.update([result.finish_reason, "rows"], tokens=len(result.ids), steps=result.steps)
        if counts["rows"] <= _LOOKED_AT and not args.split and self._translates(source):
            counts["documents"] += len(sentences_of(source, args.source_lang)[0]) > 1

    def text(self, seconds: float) -> str:
        args, counts, engine, layout = (
            self._args,
            self._counts,
            self._job.engine,
            self._model.layout,
        )
        tokens, seconds = counts["tokens"], seconds - engine.compiling
        gain = tokens / max(counts["steps"], 1)
        used = [drafts for drafts, steps in engine.steps.most_common() if steps]
        sizes = f" at {' and '.join(dict.fromkeys(map(str, used)))}" if used else ""
        drafted = any(drafts.size for drafts in used)
        mode = (
            "sampling"
            if args.samples
            else "relaxed mode"
            if args.beta > 1 and drafted
            else "exact mode"
        )
        mode = f"drafter {engine.name}, {mode}"
        if args.num_beams > 1:
            mode = f"beam search of {args.num_beams}, which uses no drafter"
        mesh = f", mesh data={layout.data},model={layout.model}" if layout.mesh.size > 1 else ""
        lines = [
            f"{counts['rows']} rows, {tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} "
            f"tokens/s) and {engine.compiling:.1f} s of compiling; "
            f"{gain:.2f} tokens per step{sizes}; {mode}, "
            f"{args.quantize or args.dtype}, {self._model.verifier.kernels.name}{mesh}"
        ]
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
        if counts["documents"] * 5 >= min(counts["rows"], _LOOKED_AT) > 0:
            lines.append(
                "rows hold several sentences, of which a translation model may drop some; "
                "--split sentences translates each by itself"
            )
        return "\n".join(lines)

    def _translates(self, source: str) -> bool:
        """Whether the task is plainly translation."""
        asked = (self._args.prefix + source).lstrip().lower().startswith("translate ")
        return (
            asked
            or self._model.tokenizer.kind.startswith(("Marian", "M2M100", "Nllb"))
            or bool(self._args.target_lang)
        )
