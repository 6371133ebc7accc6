"""Where a command may write. It replaces only what a command of ours made, and checks first."""

from collections.abc import Callable

from specdec_jax.errors import require
from specdec_jax.files.paths import (
    Path,
    has_content,
    is_remote,
    open_bytes,
    prepare_for_writing,
    same_file,
)
from specdec_jax.files.plot_files import PLOTS, is_plot
from specdec_jax.files.stored import is_record

# Every trace page starts with this text, which is how a later job recognises one.
PAGE_START = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Speculative decoding, step by step</title>"""


def check_destination(path: Path, *others: Path | None) -> None:
    """Refuses a path that cannot be a file, or that is one of the job's `others`."""
    prepare_for_writing(path)
    if not is_remote(path):
        require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
    require(not path.is_dir(), f"cannot write {path}: it is a folder")
    for other in filter(None, others):
        require(
            not same_file(path, other),
            f"{path} is also the input file, a model's file or another output; "
            "writing to it would lose that",
        )


def check_report(path: Path | None, *others: Path | None) -> None:
    if path:
        check_destination(path, *others)
        _require_ours(path, "a report", lambda path: is_record(path, "settings"))


def check_trace(path: Path | None, *others: Path | None) -> None:
    def is_trace(path: Path) -> bool:
        with open_bytes(path, "r") as file:
            return file.read(len(PAGE_START)) == PAGE_START.encode()

    if path:
        check_destination(path, *others)
        _require_ours(path, "a trace", is_trace)


def check_plots(folder: Path | None) -> None:
    if folder:
        prepare_for_writing(folder)
        require(folder.is_dir() or not folder.exists(), f"{folder} is a file, not a folder")
        for name in PLOTS:
            _require_ours(folder / name, "a plot", is_plot)


def _require_ours(path: Path, what: str, is_ours: Callable[[Path], bool]) -> None:
    require(
        not has_content(path) or is_ours(path),
        f"{path} is not {what} of ours, so it is not replaced; move it, or choose another name",
    )
