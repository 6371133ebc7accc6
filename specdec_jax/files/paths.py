"""Files that may be local or in a bucket, as in `gs://bucket/name`."""

import hashlib
import os
import pathlib
import re
from typing import IO, cast

import platformdirs
from etils.epath import Path as Path
from etils.epath import backend

from specdec_jax.errors import require

PARTIAL = ".specdec-partial"  # ends the name of a file that is still being written


def path_of(name: str | os.PathLike[str]) -> Path:
    """For a name that the user gave, which may be a URL of a kind that we cannot open."""
    require(
        re.match(r"(gs|s3|az|hf)://|(?![a-z][\w+]+://)", os.fspath(name)),
        f"cannot open {name}: give a local path or a bucket's, as in gs://BUCKET/NAME; "
        "for a model on the hub, give its id, as in google-t5/t5-small",
    )
    return Path(name)


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or an open descriptor, where writing replaces nothing."""
    if is_remote(path):
        return False
    local = pathlib.Path(path)
    descriptor = re.match("/dev/(std|fd/)|/proc/", str(path))
    return bool(descriptor) or local.is_fifo() or local.is_char_device()


def absolute(path: Path) -> Path:
    """With links followed. `Path.resolve` would turn a bucket's path into a local one."""
    return path if is_remote(path) else Path(os.path.realpath(path))


def same_file(one: Path, other: Path) -> bool:
    """Whether both name one file, which need not exist yet. Devices and pipes never count."""
    first, second = absolute(one), absolute(other)
    if is_remote(first) or is_remote(second):
        return first == second
    if pathlib.Path(first).is_file() and pathlib.Path(second).is_file():
        return pathlib.Path(first).samefile(str(second))
    return first == second and not is_stream(first)


def has_content(path: Path) -> bool:
    """Whether replacing this file would lose anything."""
    return not is_stream(path) and path.exists() and path.stat().length > 0


def prepare_for_writing(path: Path) -> None:
    """Every host calls this for a job's output, before it looks there.

    gcsfs keeps a folder's listing for ever, which would hide what other hosts and runs write.
    """
    if is_remote(path):
        listings = backend.fsspec_backend.fs(path).dircache
        listings.use_listings_cache = False
        listings.clear()


def cache_folder() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec_jax"))


def matching(folder: Path, pattern: str) -> list[Path]:
    """`Path.glob` would read brackets in the folder's own name as a pattern too."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if path.match(pattern))


def open_bytes(path: Path, mode: str) -> IO[bytes]:
    return cast(IO[bytes], path.open(f"{mode}b"))


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one, never a part."""
    if is_remote(path) or is_stream(path):  # a bucket's object appears only once it is whole
        path.write_bytes(data)
        return
    path = absolute(path)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.write_bytes(data)
    partial.replace(path)


def local_copy(path: Path) -> pathlib.Path:
    """For libraries that map a file. A bucket's file is copied to this host once."""
    if not is_remote(path):
        return pathlib.Path(path)
    cache, status = cache_folder(), path.stat()
    folder = Path(platformdirs.user_cache_dir("specdec_jax")) if is_remote(cache) else cache
    name = hashlib.sha256(f"{path} {status.length} {status.mtime}".encode()).hexdigest()[:32]
    copy = folder / "copies" / name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        path.copy(copy.with_suffix(f".{os.getpid()}"), overwrite=True).replace(copy)
    return pathlib.Path(copy)


def at_revision(model: str, revision: str | None) -> str:
    """One name for a hub id and its revision, as in `owner/model@v2`, which runs can store."""
    if revision is None:
        return model
    require(not path_of(model).is_dir(), f"--revision is for a hub id, and {model} is a folder")
    return f"{model.partition('@')[0]}@{revision}"
