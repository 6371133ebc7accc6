"""The file `drafter.json`, which describes a trained drafter. This module imports no JAX."""

import dataclasses
import os
import re
from typing import Any

from specdec_jax.drafters.kinds import KINDS
from specdec_jax.errors import require
from specdec_jax.files.paths import Path, matching, path_of
from specdec_jax.files.stored import as_dataclass, check_types, read_record, write_record
from specdec_jax.options.checks import option_types
from specdec_jax.options.decoding import HubOptions

FORMAT_VERSION = 3
_OLDEST_VERSION = 2
BUNDLED = Path(__file__).parent.parent / "bundled"
_FILE, WEIGHTS = "drafter.json", "weights.safetensors"


@dataclasses.dataclass(frozen=True)
class Card:
    """A trained drafter's kind and sizes, and the model and prefix that it was trained for."""

    kind: str
    model: str
    fingerprint: str
    """A digest of that model's weights."""
    prefix: str
    network: dict[str, Any]
    """The sizes of the network, as the fields of its kind's shape."""
    tokens_per_step: float | None = None
    """The tokens per step that it reached on its training run's held-out lines."""
    design: str | None = None
    """A digest of the model's sizes and vocabulary, which fine-tuning keeps. Version 2 lacks it."""

    @classmethod
    def read(cls, folder: Path) -> "Card":
        path = folder / _FILE
        require(
            holds_drafter(folder),
            f"{folder} has no {_FILE}, as the output folder of `specdec train` does",
        )
        record, version = read_record(path, FORMAT_VERSION, _OLDEST_VERSION)
        card = as_dataclass(cls, record, path)
        require(
            card.kind in KINDS, f"{path} is of the unknown kind {card.kind!r}; upgrade specdec_jax"
        )
        check_network(card.network, card.kind, path)
        if version == 2 and card.kind == "attached":  # That version had no head for trees.
            card.network.setdefault("tree_depth", 0)
        return card

    def write(self, folder: Path) -> None:
        write_record(folder / _FILE, FORMAT_VERSION, dataclasses.asdict(self))


def check_network(network: dict[str, Any], kind: str, path: Path) -> None:
    """Refuses a stored network shape that has a field of the wrong type."""
    config = KINDS[kind]
    check_types(network, option_types(config) | config.DERIVED_SIZES, path)


def locate(name: str | os.PathLike[str], hub: HubOptions | None = None) -> Path:
    """Returns a drafter's folder. It tries a path, then a bundled name, then a hub id."""
    folder = path_of(name)
    if folder.exists():
        return folder
    if holds_drafter(BUNDLED / folder):
        return BUNDLED / folder
    if is_hub_id(name):
        from specdec_jax.models.importers.repository import Repository

        if (repository := Repository(os.fspath(name), hub)).find(_FILE):
            return repository.file(WEIGHTS).parent
    return folder


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """Returns whether a name is a hub id, like `owner/name`.

    If there is a local folder called `owner`, the name is taken for a mistyped path.
    """
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@.+)?", os.fspath(name))
    return bool(found and not Path(found[1]).is_dir())


def bundled_cards() -> list[tuple[Path, Card]]:
    return [(folder, Card.read(folder)) for folder in filter(holds_drafter, matching(BUNDLED, "*"))]


def holds_drafter(folder: Path) -> bool:
    return (folder / _FILE).exists()
