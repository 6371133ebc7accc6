"""`drafter.json`: what a trained drafter is, and what it is for. Imports no JAX."""

import dataclasses
import os
import re
from typing import Any

from specdec_jax.drafters.kinds import KINDS
from specdec_jax.errors import explained, require
from specdec_jax.files.paths import Path, matching, path_of
from specdec_jax.files.stored import read_record, write_record

FORMAT_VERSION = 3
_OLDEST_VERSION = 2  # its attached drafters have no tree head
BUNDLED = Path(__file__).parent.parent / "bundled"
_FILE, WEIGHTS = "drafter.json", "weights.safetensors"


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    model: str
    fingerprint: str
    prefix: str
    network: dict[str, Any]  # the fields of its kind's shape
    tokens_per_step: float | None = None  # on its run's held-out lines
    design: str | None = None  # of the model, which fine-tuning does not change; new in version 3

    @classmethod
    def read(cls, folder: Path) -> "Card":
        path = folder / _FILE
        require(
            holds_drafter(folder),
            f"{folder} has no {_FILE}, as the output folder of `specdec train` does",
        )
        record, _ = read_record(path, FORMAT_VERSION, _OLDEST_VERSION)
        kind = record.get("kind")
        require(str(kind) in KINDS, f"{path} is of the unknown kind {kind!r}; upgrade specdec_jax")
        with explained(f"{path} is damaged"):
            return cls(**record)

    def write(self, folder: Path) -> None:
        write_record(folder / _FILE, FORMAT_VERSION, dataclasses.asdict(self))


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder of that name or, if there is none, a bundled drafter's or a copy of the hub's."""
    folder = path_of(name)
    if folder.exists():
        return folder
    if holds_drafter(BUNDLED / folder):
        return BUNDLED / folder
    if is_hub_id(name):
        from specdec_jax.models.importers.repository import Repository

        if (repository := Repository(os.fspath(name))).find(_FILE):
            return repository.file(WEIGHTS).parent
    return folder


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """`owner/name` is taken for a mistyped path if there is a folder called `owner`."""
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@.+)?", os.fspath(name))
    return bool(found and not Path(found[1]).is_dir())


def bundled_cards() -> list[tuple[Path, Card]]:
    return [(folder, Card.read(folder)) for folder in filter(holds_drafter, matching(BUNDLED, "*"))]


def holds_drafter(folder: Path) -> bool:
    return (folder / _FILE).exists()
