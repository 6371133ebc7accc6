"""The hidden file beside a `decode` output, which says whose rows those are."""

import dataclasses
import zlib
from typing import Any

from specdec_jax.errors import explained
from specdec_jax.files.paths import Path, absolute, is_stream, open_bytes
from specdec_jax.files.stored import is_record, read_record, write_record

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class JobRecord:
    settings: dict[str, Any]  # all that decides the rows
    checksum: int | None = None  # of the output, once the job has finished

    @classmethod
    def read(cls, output: Path) -> "JobRecord | None":
        path = _beside(output)
        if not is_record(path, "settings"):
            return None
        with explained(f"{path} is damaged"):
            return cls(**read_record(path, FORMAT_VERSION)[0])

    def write(self, output: Path) -> None:
        if not is_stream(output):
            write_record(_beside(output), FORMAT_VERSION, vars(self))

    def finish(self, output: Path) -> None:
        if not is_stream(output):
            dataclasses.replace(self, checksum=checksum_of(output)).write(output)


def checksum_of(path: Path) -> int:
    checksum = 0
    with open_bytes(path, "r") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _beside(output: Path) -> Path:
    output = absolute(output)
    return output.with_name(f".{output.name}.specdec.json")
