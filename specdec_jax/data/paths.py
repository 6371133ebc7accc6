"""Files that may be local or in a bucket, as in `gs://bucket/name`."""

import hashlib
import os
import pathlib
from typing import IO, cast

import platformdirs
from etils.epath import Path as Path


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def same_file(one: Path, other: Path) -> bool:
    """Whether both name one local file, and not a device or a pipe."""
    first, second = pathlib.Path(one), pathlib.Path(other)
    return first.is_file() and second.is_file() and first.samefile(second)


def cache_folder() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec_jax"))


def matching(folder: Path, pattern: str) -> list[Path]:
    """`Path.glob` would read brackets in the folder's own name as a pattern too."""
    return (
        sorted(path for path in folder.iterdir() if path.match(pattern)) if folder.exists() else []
    )


def open_bytes(path: Path, mode: str) -> IO[bytes]:
    return cast(IO[bytes], path.open(f"{mode}b"))


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.partial")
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
