"""The Python interface: text in, results out."""

import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from jax.sharding import Mesh

from specdec_jax.data.rows import Row, trimmed
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.errors import require
from specdec_jax.generator import Generator
from specdec_jax.job import warn_of_capped
from specdec_jax.options import DecodeOptions, LoadOptions, suggestion
from specdec_jax.result import Result

__all__ = ["Result", "SpecDec"]


class SpecDec:
    """An encoder-decoder with a drafter. Make one with `from_pretrained`."""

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
    ) -> "SpecDec":
        """Loads a checkpoint by hub id or from a folder.

        `drafter` is "auto", "none", "copy", the output folder of `specdec train`, or your own.
        `revision` is a branch, tag or commit on the hub.
        `dtype` is "float32" or "bfloat16".
        `mesh` is "data=4,model=2", the same as a dictionary, or a JAX mesh with those two axes.
        """
        given = None
        if isinstance(mesh, Mesh):
            require(mesh.axis_names == ("data", "model"), "a mesh's axes must be data and model")
            given, mesh = Mesh(mesh.devices, mesh.axis_names), None
        elif isinstance(mesh, Mapping):
            mesh = ",".join(f"{name}={size}" for name, size in mesh.items())
        options = LoadOptions(revision=revision, dtype=dtype, quantize=quantize, mesh=mesh)
        chosen = "none" if drafter is None else drafter
        return cls(Generator.load(os.fspath(model), chosen, options, given))

    def generate(self, texts: str | Iterable[str], **options: Any) -> list[Result]:
        """One result for each text, in order.

        The options are the flags of `specdec decode` as keywords, such as prefix, batch_size,
        block_size, beta, max_new_tokens, num_beams and temperature. The lines of a file are read
        as the command reads them, without the spaces at their ends.
        """
        chosen, lines = _options(options), isinstance(texts, io.TextIOBase)
        given = [texts] if isinstance(texts, str) else texts
        rows = [_row(text, f"texts[{index}]", lines) for index, text in enumerate(given)]
        results = list(self._generator.job(chosen, rows).results(rows))
        warn_of_capped(sum(r.finish_reason == "length" for r in results), len(results), chosen)
        return results

    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """The output for one text, in pieces as blocks are accepted. Joined, they are its text."""
        require(isinstance(text, str), f"stream takes one text, not {type(text).__name__}")
        return self._generator.stream(_row(text, "the text"), _options(options))


def _row(text: str, place: str, is_line: bool = False) -> Row:
    require(isinstance(text, str), f"{place} is {type(text).__name__}, not text")
    return Row.of(trimmed(text) if is_line or text.endswith("\n") else text, place)


def _options(given: dict[str, Any]) -> DecodeOptions:
    known = [field.name for field in dataclasses.fields(DecodeOptions)]
    for name in given:
        require(name in known, f"there is no option {name!r}; {suggestion(name, known)}")
    return DecodeOptions(**given)
