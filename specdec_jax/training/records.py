"""The records that say what a run's folder or a folder of distilled data holds. Imports no JAX."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from specdec_jax.data.paths import Path, matching
from specdec_jax.data.stored import read_record, write_record
from specdec_jax.drafters.card import V1_NETWORK
from specdec_jax.errors import explained, flag, require


class Record(NamedTuple):
    file: str
    version: int  # covers the files beside it too
    what: str
    free: tuple[str, ...]  # the names that may differ when a job resumes


_PACING = "minutes", "steps", "learning_rate", "evaluations", "checkpoint_seconds"
_DISTILLING = "distill_batch_size", "distill_dtype"
RUN = Record("run.json", 2, "another run", ("model", *_DISTILLING, *_PACING))
DATA = Record("distilled.json", 2, "other distilled data", ("model", "lines", "shards"))
OWN_DATA = "distilled"  # where a run keeps the data that it distils itself
V1_SHARDS = "v1-*.safetensors"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """How a folder of shards was distilled."""

    SETTINGS: ClassVar = (
        "prefix",
        "max_new_tokens",
        "num_beams",
        "length_penalty",
        "source_lang",
        "target_lang",
    )

    model: str
    fingerprint: str
    kind: str
    prefix: str
    max_new_tokens: int | None
    num_beams: int
    length_penalty: float
    input: str  # a digest of the sources' ids
    lines: int
    shards: int
    source_lang: str | None = None
    target_lang: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        require(
            (folder / DATA.file).exists(),
            f"{folder} has no {DATA.file}: --distilled takes the output of `specdec distill`",
        )
        with explained(f"{folder / DATA.file} is damaged"):
            return cls(**recorded(folder, DATA))

    def paths(self, folder: Path) -> list[Path]:
        paths = [shard_path(folder, number) for number in range(self.shards)]
        missing = [path.name for path in paths if not path.exists()]
        require(
            not missing,
            f"{folder} lacks {len(missing)} of its {self.shards} shards; "
            "run its `specdec distill` again",
        )
        return matching(folder, V1_SHARDS) + paths


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.safetensors"


def recorded(folder: Path, record: Record) -> dict[str, Any]:
    """What the folder's record says; nothing if it has none."""
    if not (folder / record.file).exists():
        return {}
    values, version = read_record(folder / record.file, record.version)
    if version == 1:
        values = {"kind": "attached"} | V1_NETWORK | values
        values["fingerprint"] = values.pop("model", None)
    return values


def require_ours(folder: Path, *marks: str) -> None:
    """Refuses to write among someone's other files."""
    require(
        not folder.exists()
        or all(path.suffix == ".partial" for path in folder.iterdir())
        or any(matching(folder, mark) for mark in marks),
        f"{folder} holds other files; give --output a new or empty folder",
    )


def check(folder: Path, record: Record, values: dict[str, Any]) -> None:
    """Refuses a folder whose record differs from `values`, other than in its free names."""
    flags = {"fingerprint": "model"}
    changes = [
        f"{flag(flags.get(name, name))} was {old!r} and is now {values[name]!r}"
        for name, old in recorded(folder, record).items()
        if name not in record.free and old != values.get(name, old)
    ]
    require(
        not changes,
        f"{folder} holds {record.what} ({'; '.join(changes)}); give --output a new folder",
    )


def write(folder: Path, record: Record, values: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / record.file, record.version, values)
