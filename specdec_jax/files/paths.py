"""Files that may be local or in a bucket, as in `gs://bucket/name`."""

import hashlib
import os
import pathlib
import re
from typing import IO, cast

import platformdirs
from etils.epath import Path as Path
from etils.epath import backend, gpath

from specdec_jax.errors import require

PARTIAL = ".specdec-partial"  # This ends the name of a file that is still being written.

# Where TensorFlow is installed, epath would open buckets with tf.io.gfile, whose files and errors
# differ from fsspec's. Orbax and TFDS make paths of their own, so this holds for the whole process.
# Setting EPATH_USE_TF would not do, since epath may have read it already.
gpath._is_tf_installed = lambda: False  # type: ignore[assignment]


def path_of(name: str | os.PathLike[str]) -> Path:
    """Returns the path that the user named, and refuses a URL of a kind that we cannot open."""
    require(
        re.match(r"(gs|s3|az|hf)://|(?![a-z][\w+]+://)", os.fspath(name)),
        f"cannot open {name}: give a local path or a bucket's, as in gs://BUCKET/NAME; "
        "for a model on the hub, give its id, as in google-t5/t5-small",
    )
    return Path(name)


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def is_stream(path: Path) -> bool:
    """Returns whether it is a device, a pipe or a descriptor, where writing replaces nothing."""
    if is_remote(path):
        return False
    local = pathlib.Path(path)
    descriptor = re.match("/dev/(std|fd/)|/proc/", str(path))
    return bool(descriptor) or local.is_fifo() or local.is_char_device()


def absolute(path: Path) -> Path:
    """Returns the path with links followed. `Path.resolve` would make a bucket's path local."""
    return path if is_remote(path) else Path(os.path.realpath(path))


def same_file(one: Path, other: Path) -> bool:
    """Returns whether both name one file, which need not exist. Devices and pipes never do."""
    first, second = absolute(one), absolute(other)
    if is_remote(first) or is_remote(second):
        return first == second
    if pathlib.Path(first).is_file() and pathlib.Path(second).is_file():
        return pathlib.Path(first).samefile(str(second))
    return first == second and not is_stream(first)


def has_content(path: Path) -> bool:
    """Returns whether replacing this file would lose anything."""
    return not is_stream(path) and path.exists() and path.stat().length > 0


def prepare_for_writing(path: Path) -> None:
    """Turns off a bucket's cache of listings. Every host calls this before it reads an output.

    gcsfs keeps a folder's listing for ever, which would hide what other hosts and runs write.
    """
    if is_remote(path):
        listings = backend.fsspec_backend.fs(path).dircache
        listings.use_listings_cache = False
        listings.clear()


def cache_folder() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec_jax"))


def matching(folder: Path, pattern: str) -> list[Path]:
    """Lists a folder's entries that match. `Path.glob` would read its own name as a pattern too."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if path.match(pattern))


def open_bytes(path: Path, mode: str) -> IO[bytes]:
    return cast(IO[bytes], path.open(f"{mode}b"))


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one, never a part."""
    if is_remote(path) or is_stream(path):  # A bucket's object appears only once it is whole.
        path.write_bytes(data)
        return
    path = absolute(path)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.write_bytes(data)
    partial.replace(path)


def local_copy(path: Path) -> pathlib.Path:
    """Returns a local path, for libraries that need one. A bucket's file is downloaded once."""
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
    """Joins a hub id and its revision into one name that runs can store, like `owner/model@v2`."""
    if revision is None:
        return model
    require(not path_of(model).is_dir(), f"--revision is for a hub id, and {model} is a folder")
    return f"{model.partition('@')[0]}@{revision}"
