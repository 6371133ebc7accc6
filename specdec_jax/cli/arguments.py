"""Flags from dataclasses, and the ones that the decoding commands share."""

import dataclasses
import importlib.util
from typing import TYPE_CHECKING, TypeVar

import tyro

from specdec_jax.data.paths import Path, is_remote, same_file
from specdec_jax.data.rows import Rows
from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions, HostOptions, LoadOptions

if TYPE_CHECKING:
    from specdec_jax.generator import Generator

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


def require_extra(user: str, extra: str, *modules: str) -> None:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    require(
        not missing,
        f"{user} needs {', '.join(missing)}; install the extra, as in pip install '.[{extra}]'",
    )


def join_hosts(options: HostOptions) -> bool:
    """Says whether this is the host that writes and reports."""
    from specdec_jax import hosts

    if options.distributed:
        hosts.join(options.coordinator, options.num_processes, options.process_id)
    return hosts.is_first()


def check_destination(path: Path | None, *others: Path | None) -> None:
    """Fails now, not after the work, and leaves an existing file as it is."""
    if path is None:
        return
    if not is_remote(path):
        require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
        require(not path.is_dir(), f"cannot write {path}: it is a folder")
    for other in filter(None, others):
        require(
            not same_file(path, other) and (path != other or str(path).startswith("/dev/")),
            f"{path} is also the input file, or another output; writing to it would lose that",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs(LoadOptions):
    model: str
    """A Hugging Face hub id, a checkpoint folder, or a verifier from `specdec train`."""
    drafter: str = "auto"
    """auto, none, copy, or the output folder of `specdec train`."""
    input: Path | None = None
    """Source text, one a line, or tfds:NAME:SPLIT. By default standard input."""
    field: str | None = None
    """Read JSON Lines or a dataset, and take the text under this key."""

    @property
    def rows(self) -> Rows:
        return Rows(self.input, self.field)

    def load(self) -> "Generator":
        from specdec_jax.generator import Generator

        return Generator.load(self.model, self.drafter, self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(DecodeOptions, Inputs):
    def __post_init__(self) -> None:
        DecodeOptions.__post_init__(self)
        LoadOptions.__post_init__(self)
