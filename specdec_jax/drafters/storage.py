"""A trained drafter's folder: `drafter.json`, and an Orbax checkpoint of named arrays."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np

from specdec_jax.data.stored import read_record, write_record
from specdec_jax.drafters.block import BlockDrafter
from specdec_jax.drafters.block_network import BlockConfig, BlockNetwork
from specdec_jax.errors import explained, require
from specdec_jax.models.builder import Builder, named_weights
from specdec_jax.models.transformer import EncoderDecoder

FORMAT_VERSION = 1
_CARD, _WEIGHTS = "drafter.json", "weights"


@dataclasses.dataclass(frozen=True)
class Card:
    """What a drafter is, and what it was trained for."""

    model: str
    fingerprint: str
    prefix: str
    network: BlockConfig


def save_drafter(folder: Path, card: Card, network: BlockNetwork) -> None:
    import orbax.checkpoint as ocp  # slow to import, and decoding with `copy` never needs it

    # Host arrays record no devices, so the folder opens on any machine.
    weights = jax.device_get(named_weights(network))
    path, fresh = folder.resolve() / _WEIGHTS, folder.resolve() / f"{_WEIGHTS}.partial"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(fresh, weights, force=True)
    shutil.rmtree(path, ignore_errors=True)  # only now, so that a full disk costs no drafter
    fresh.rename(path)
    write_record(folder / _CARD, FORMAT_VERSION, {"kind": "attached", **dataclasses.asdict(card)})


def holds_drafter(folder: Path) -> bool:
    return (folder / _CARD).is_file()


def read_card(folder: Path) -> Card:
    path = folder / _CARD
    require(
        holds_drafter(folder),
        f"{folder} has no {_CARD}: --drafter takes auto, none, copy, "
        "or the output folder of a finished `specdec train`",
    )
    record = read_record(path, FORMAT_VERSION)
    kind = record.pop("kind", None)
    require(kind == "attached", f"{path} is of the unknown kind {kind!r}; upgrade specdec_jax")
    with explained(f"{path} is damaged"):
        return Card(network=BlockConfig(**record.pop("network")), **record)


def load_drafter(folder: Path, model: str, verifier: EncoderDecoder) -> BlockDrafter:
    import orbax.checkpoint as ocp

    card, fingerprint = read_card(folder), verifier.fingerprint()
    require(
        card.fingerprint == fingerprint,
        f"the drafter in {folder} was trained for {card.model} (weights {card.fingerprint}), "
        f"not for {model} (weights {fingerprint})",
    )
    with explained(f"cannot read {folder / _WEIGHTS}"), ocp.StandardCheckpointer() as checkpointer:
        weights = checkpointer.restore(folder.resolve() / _WEIGHTS)
        build = Builder(lambda name, shape, fill: np.asarray(weights[name]), verifier.kernels)
        network = BlockNetwork(build, card.network)
    return BlockDrafter.attach(network, verifier)
