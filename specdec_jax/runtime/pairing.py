"""Finds the drafter that a name stands for, and checks that it suits the model."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from specdec_jax.drafters.assistant import Assistant
from specdec_jax.drafters.card import Card, bundled_cards, holds_drafter, is_hub_id, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import load_drafter
from specdec_jax.errors import SpecDecError, require
from specdec_jax.files.paths import Path
from specdec_jax.kernels.cpu import CpuKernels
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.families import import_model, load_tokenizer
from specdec_jax.models.importers.shapes import ConfigOnly
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.runtime.pretrained import Pretrained
from specdec_jax.text.tokenizer import Tokenizer


class Paired(NamedTuple):
    name: str
    drafter: Drafter | None
    prefix: str | None = None  # that it was trained with


def find_drafter(name: str | os.PathLike[str]) -> Callable[[Pretrained], Paired]:
    """Refuses a wrong name at once. Gives the function that loads it beside the model."""
    if name in ("auto", "copy", "none"):
        return lambda _: Paired("none", None) if name == "none" else Paired("copy", CopyDrafter())
    folder, shown = locate(name), os.fspath(name)
    require(
        folder.exists() or is_hub_id(name),
        f"there is no drafter {name}: --drafter takes auto, none, copy, the output folder of "
        "`specdec train`, or a smaller model; either may be an id on the hub",
    )
    if holds_drafter(folder) or (folder.exists() and not (folder / "config.json").exists()):
        card = Card.read(folder)
        return lambda model: trained(shown, folder, card, model)
    checkpoint = Checkpoint(shown)
    return lambda model: Paired(shown, _assistant(checkpoint, model))


def trained(name: str, folder: Path, card: Card, model: Pretrained) -> Paired:
    if not check_model(folder, card, model):
        warnings.warn(
            f"the drafter {name} was trained for {card.model}, whose weights are not those of "
            f"{model.name}. The output stays exact, but fewer drafts may pass; "
            f"`specdec train --start-from {name} --model {model.name}` adapts it",
            stacklevel=2,
        )
    return Paired(name, load_drafter(folder, card, model.verifier), card.prefix)


def bundled_for(model: Pretrained, sources: Sequence[str]) -> tuple[Path, Card] | None:
    """The package's own drafter for these weights, if most of these sources have its prefix."""
    for folder, card in bundled_cards():
        count = sum(source.lstrip().startswith(card.prefix.strip()) for source in sources)
        if card.fingerprint == model.identity.fingerprint and 2 * count > len(sources):
            return folder, card
    return None


def design_of(config: ModelConfig, tokenizer: Tokenizer) -> str:
    return f"{'-'.join(map(str, config.sizes))} {tokenizer.digest}"


def check_model(folder: Path, card: Card, model: Pretrained) -> bool:
    """Refuses a model of another shape or vocabulary. Says whether it has the very same weights."""
    if card.fingerprint == model.identity.fingerprint:
        return True
    require(
        (card.design or _design_by_name(card.model)) == design_of(model.config, model.tokenizer),
        f"the drafter in {folder} was trained for {card.model} (weights {card.fingerprint}), and "
        f"{model.name} (weights {model.identity.fingerprint}) is not known to have that shape "
        "and vocabulary",
    )
    return False


def _design_by_name(name: str) -> str | None:
    """For a card of version 2, which has only its model's name."""
    if not (Path(name).is_dir() or is_hub_id(name)):
        return None
    try:
        checkpoint = ConfigOnly(name)
        return design_of(import_model(checkpoint)[0], load_tokenizer(checkpoint))
    except SpecDecError:
        return None


def _assistant(checkpoint: Checkpoint, model: Pretrained) -> Assistant:
    require(
        load_tokenizer(checkpoint).digest == model.tokenizer.digest,
        f"{checkpoint.name} cannot draft for {model.name}, since their vocabularies differ",
    )
    # A drafter's rounding cannot change the output, so it takes the type that is fastest.
    kernels, (config, fetch) = model.verifier.kernels, import_model(checkpoint)
    dtype = "int8" if isinstance(kernels, CpuKernels) else "bfloat16"
    return Assistant(EncoderDecoder(Builder(fetch, kernels, jnp.dtype(dtype)), config))
