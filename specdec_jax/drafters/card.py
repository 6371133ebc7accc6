"""`drafter.json`: what a trained drafter is, and what it is for. Imports no JAX."""

import dataclasses
from typing import Any

from specdec_jax.data.paths import Path, matching
from specdec_jax.data.stored import read_record, write_record
from specdec_jax.drafters.kinds import KINDS
from specdec_jax.errors import explained, require

FORMAT_VERSION = 3
_OLDEST_VERSION = 2  # its attached drafters have no tree head
BUNDLED = Path(__file__).parent.parent / "bundled"
_FILE = "drafter.json"


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    model: str
    fingerprint: str
    prefix: str
    network: dict[str, Any]  # the fields of its kind's shape
    tokens_per_step: float | None = None  # on its run's held-out lines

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

    def require_model(self, folder: Path, model: str, fingerprint: str) -> None:
        require(
            self.fingerprint == fingerprint,
            f"the drafter in {folder} was trained for {self.model} (weights {self.fingerprint}), "
            f"not for {model} (weights {fingerprint})",
        )


def locate(folder: Path) -> Path:
    """The folder itself or, if there is none, the bundled drafter of that name."""
    return BUNDLED / folder if not folder.exists() and holds_drafter(BUNDLED / folder) else folder


def bundled_cards() -> list[tuple[Path, Card]]:
    return [(folder, Card.read(folder)) for folder in filter(holds_drafter, matching(BUNDLED, "*"))]


def holds_drafter(folder: Path) -> bool:
    return (folder / _FILE).exists()
