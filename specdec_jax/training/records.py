"""The records that say what a run's folder or a folder of distilled data holds. Imports no JAX."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from specdec_jax.errors import explained, require
from specdec_jax.files.paths import Path, matching, prepare_for_writing
from specdec_jax.files.stored import differences, is_record, read_record, write_record


class Record(NamedTuple):
    file: str
    version: int  # also that of the files beside it
    what: str
    free: tuple[str, ...]  # the names that may differ when a job resumes


_PACING = "minutes", "steps", "learning_rate", "evaluations", "checkpoint_seconds"
_DISTILLING = "distill_batch_size", "distill_dtype"
_CUTTING = "truncate", "max_source_tokens"  # the input's digest shows any change that these make
RUN = Record("run.json", 3, "another run", ("model", *_DISTILLING, *_PACING, *_CUTTING))
DATA = Record(
    "distilled.json", 3, "other distilled data", ("model", "lines", "shards", "states", *_CUTTING)
)
OWN_DATA = "distilled"  # where a run keeps the data that it distils itself
_OLDEST_VERSION = 2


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
    digest: str | None = None  # of the model's weights; version 2 has none
    max_source_tokens: int | None = None  # where sources are cut, if they may be
    states: bool = True  # whether they are stored, if its kind of drafter reads them
    sample: int | None = None  # the lines taken from the input, if not all

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        require(
            is_record(folder / DATA.file, "kind"),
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
        return paths


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.safetensors"


def recorded(folder: Path, record: Record) -> dict[str, Any]:
    """What the folder's record says; nothing if it has none of ours."""
    if not is_record(folder / record.file, "kind"):
        return {}
    values, version = read_record(folder / record.file, record.version, _OLDEST_VERSION)
    if version == 2 and record is RUN:  # that version cut long sources without being asked
        values["truncate"] = True
    if record is RUN and values["kind"] == "attached":  # and its drafters had no tree head
        values.setdefault("tree_depth", 0)
    return values


def require_ours(folder: Path, record: Record) -> None:
    """Refuses to write among someone's other files."""
    prepare_for_writing(folder)
    hint = ", and name this one in --start-from" * (folder / "drafter.json").exists()
    require(
        _is_ours(folder, record),
        f"{folder} holds other files, and no {record.file} of ours; "
        f"give --output a new or empty folder{hint}",
    )


def _is_ours(folder: Path, record: Record) -> bool:
    """A run distils before it writes its record, so its data may be there alone."""
    # Hidden files are our locks and partial files, or a desktop's, which we never replace.
    return is_record(folder / record.file, "kind") or all(
        path.name.startswith(".")
        or path.name == f"{record.file}.partial"
        or (record is RUN and path.name == OWN_DATA and path.is_dir() and _is_ours(path, DATA))
        for path in matching(folder, "*")
    )


def check(folder: Path, record: Record, values: dict[str, Any]) -> None:
    """Refuses a folder whose record differs from `values`, other than in its free names."""
    changes = differences(recorded(folder, record), values, record.free)
    require(not changes, f"{folder} holds {record.what} ({changes}); give --output a new folder")


def write(folder: Path, record: Record, values: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / record.file, record.version, values)
