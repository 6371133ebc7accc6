"""Flags from dataclasses, and the ones that `decode` and `bench` share."""

import dataclasses
from pathlib import Path
from typing import TypeVar

import tyro

from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions, check_dtype

Arguments = TypeVar("Arguments")


def parse(
    kind: type[Arguments], command: str, description: str | None, argv: list[str]
) -> Arguments:
    # tyro wraps an error from the constructor in a page of its own, so check afterwards.
    unchecked: type[Arguments] = type(kind.__name__, (kind,), {"__post_init__": lambda self: None})
    parsed = tyro.cli(
        unchecked,
        prog=f"specdec {command}",
        description=description,
        args=argv,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    return kind(**vars(parsed))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    model: str
    """A Hugging Face hub id or a checkpoint folder: T5, Flan-T5 or BART."""
    drafter: str = "auto"
    """auto, none, copy, or the output folder of `specdec train`."""
    input: Path | None = None
    """Source text, one a line. By default standard input."""
    field: str | None = None
    """Read JSON Lines, and take the text under this key."""
    dtype: str = "float32"
    """The type of the weights: float32 or bfloat16."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(DecodeOptions, Inputs):
    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)

    def check_destination(self, path: Path | None) -> None:
        """Fails now, not after the work, and leaves an existing file as it is."""
        if path is None:
            return
        require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
        require(not path.is_dir(), f"cannot write {path}: it is a folder")
        require(
            not (self.input and path.is_file() and path.samefile(self.input)),
            f"{path} is the input file; writing to it would lose the sources",
        )
