"""Finds the drafter that a name stands for, and checks that it suits the model."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.families import build_model, import_model, load_tokenizer
from specdec_jax.checkpoints.locate import is_hub_id, locate
from specdec_jax.checkpoints.model import LoadedModel
from specdec_jax.checkpoints.shapes import ConfigOnly
from specdec_jax.drafters.assistant import Assistant, as_drafter
from specdec_jax.drafters.card import BUNDLED, WEIGHTS, Card, bundled_cards, holds_drafter
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.kinds import module_of
from specdec_jax.drafters.protocol import Drafter, checked_block_size
from specdec_jax.drafters.storage import load_drafter
from specdec_jax.engine.engine import Engine
from specdec_jax.errors import SpecDecError, explained, require, warn
from specdec_jax.files.paths import Path, absolute, open_bytes
from specdec_jax.job.user_code import call_named, names_code
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.offers import Offers
from specdec_jax.models.protocol import Source
from specdec_jax.models.verifiers import (
    REQUIRED_METHODS,
    config_of_verifier,
    is_verifier,
    kernels_of,
)
from specdec_jax.options.decoding import DecodeOptions, HubOptions
from specdec_jax.text.tokenizer import Tokenizer


class Pairing(NamedTuple):
    """The engine that runs a model with one drafter."""

    engine: Engine
    prefix: str | None = None  # The prefix that a trained drafter's sources began with.


class Drafters:
    """The drafters that a model may use: the user's, or for "auto" `copy` and bundled ones."""

    def __init__(
        self,
        model: LoadedModel,
        name: str,
        drafter: Drafter | None,
        origin: str | None = "built in",
        prefix: str | None = None,
    ):
        """`origin` says where the drafter's weights come from. It is None for a user's object."""
        self.origin = origin
        self._model, self.name, self.automatic = model, name, name == "auto"
        own_name = "copy" if self.automatic else name
        engine = Engine(model.verifier, drafter, model.layout, own_name, origin)
        self._chosen = Pairing(engine, prefix)
        self._bundled: dict[Path, Pairing] = {}  # Each is loaded when a job first needs it.

    def __str__(self) -> str:
        if not self.automatic:
            return self.name
        choices = []
        for folder, card in self._bundled_cards:
            if not card.prefix:  # This drafter suits every source.
                return f"auto ({folder.name})"
            choices.append(f"{folder.name} for {card.prefix!r}")
        return f"auto ({', or else '.join([*choices, 'copy'])})"

    def for_sources(self, sources: Sequence[str]) -> Pairing:
        """Returns the pairing for these sources.

        With "auto", a bundled drafter is used if most of the sources have its prefix.
        """
        for folder, card in self._bundled_cards:
            count = sum(source.lstrip().startswith(card.prefix.strip()) for source in sources)
            if 2 * count > len(sources):
                return self._load_bundled(folder, card)
        return self._chosen

    def main(self) -> Pairing:
        """Returns the pairing to use where the task is not known."""
        bundled = self._bundled_cards
        return self._load_bundled(*bundled[0]) if bundled else self._chosen

    def for_model(self, model: LoadedModel) -> "Drafters":
        """Returns the same drafters beside other weights."""
        chosen = self._chosen
        drafters = Drafters(model, self.name, chosen.engine.drafter, self.origin, chosen.prefix)
        fitting = dict(drafters._bundled_cards)
        for folder, _ in self._bundled_cards:
            if folder not in fitting:
                warn(
                    f"the bundled drafter {folder.name} does not fit the new verifier, "
                    "so `copy` drafts for it",
                    stacklevel=3,
                )
            elif folder in self._bundled:
                drafters._add_bundled(folder, self._bundled[folder].engine.drafter)
        return drafters

    @functools.cached_property
    def _bundled_cards(self) -> list[tuple[Path, Card]]:
        """The bundled drafters that "auto" may pick: those for this model or for its fine-tunes."""
        model = self._model
        config, stored = model.config, model.stored_identity
        if not (self.automatic and has_its_checkpoints_shape(model)):
            return []
        return [
            (folder, card)
            for folder, card in bundled_cards()
            # The sizes are compared first, since the vocabulary's digest takes a moment.
            if str(card.design).startswith(_sizes_of(config))
            and (
                (stored and card.fingerprint == stored.fingerprint)
                or card.design == design_of(model)
            )
        ]

    def _load_bundled(self, folder: Path, card: Card) -> Pairing:
        if folder not in self._bundled:
            self._add_bundled(folder, load_drafter(folder, card, self._model.verifier))
        return self._bundled[folder]

    def _add_bundled(self, folder: Path, drafter: Drafter) -> None:
        model, origin = self._model, _origin_of(folder)
        engine = Engine(model.verifier, drafter, model.layout, folder.name, origin)
        self._bundled[folder] = Pairing(engine)


def find_drafter(choice: Any, hub: HubOptions | None = None) -> Callable[[LoadedModel], Drafters]:
    """Refuses a wrong name at once, and returns the function that loads it beside the model."""
    if choice is None or choice == "none":
        return lambda model: Drafters(model, "none", None)
    if names_code(choice):
        given = call_named(choice)
        return lambda model: _own(choice, given, model)
    if not isinstance(choice, str | os.PathLike):
        _drafter_from(choice)
        return lambda model: _own(type(choice).__name__, choice, model)
    name = os.fspath(choice)
    if choice in ("auto", "copy"):
        return lambda model: Drafters(model, name, CopyDrafter())
    folder = locate(name, hub)
    require(
        folder.exists() or is_hub_id(name),
        f"there is no drafter {name}: --drafter takes auto, none, copy, the output folder of "
        "`specdec train`, or a smaller model; either may be an id on the hub",
    )
    if holds_drafter(folder) or (folder.exists() and not (folder / "config.json").exists()):
        card = Card.read(folder)
        return lambda model: _trained(name, folder, card, model)
    checkpoint = Checkpoint(name, hub)
    return lambda model: _assistant(checkpoint, model)


def within_drafters_limit(
    options: DecodeOptions, drafter: Drafter | None, lenient: bool
) -> DecodeOptions:
    """Refuses a block size over the drafter's limit or, if `lenient`, warns and lowers it."""
    if drafter is None or not options.block_size or options.num_beams > 1 or options.tree_size == 0:
        return options
    block_size = checked_block_size(options.block_size, drafter.max_block_size, lenient)
    return dataclasses.replace(options, block_size=block_size)


def require_pytree(given: Any, methods: Sequence[str], what: str) -> None:
    """Refuses an object that is no pytree or lacks a method. The message starts with `what`."""
    require(
        all(hasattr(given, name) for name in methods) and not jax.tree_util.all_leaves([given]),
        f"{what} a pytree, such as a flax.struct.dataclass, that has "
        f"{', '.join(f'`{name}`' for name in methods)}; not a {type(given).__name__}",
    )


def _drafter_from(given: Any) -> Drafter | None:
    """Returns a user's drafter, or one made from their smaller verifier or `SpecDec`."""
    if is_verifier(getattr(given, "verifier", None)) and not hasattr(given, "draft"):
        given = given.verifier
    methods = REQUIRED_METHODS if is_verifier(given) else ["draft"]
    require_pytree(given, methods, "a drafter is a name, a folder, a smaller verifier, or")
    return as_drafter(given)


def _own(name: str, given: Any, model: LoadedModel) -> Drafters:
    return Drafters(model, name, _drafter_from(given), origin=None)


def _trained(name: str, folder: Path, card: Card, model: LoadedModel) -> Drafters:
    if not check_model(folder, card, model):
        adapting = f"specdec train --start-from {name} --model {model.name}"
        if not (model.stored_identity or names_code(model.name)):
            adapting = f"specdec_jax.train(model=model, start_from={name!r}, ...)"
        warn(
            f"the drafter {name} was trained for {card.model}, whose weights are not those of "
            f"{model.name}. The output stays exact, but fewer drafts may pass; "
            f"`{adapting}` adapts it",
            stacklevel=2,
        )
    drafter = load_drafter(folder, card, model.verifier)
    return Drafters(model, name, drafter, _origin_of(folder), card.prefix)


def _origin_of(folder: Path) -> str:
    """Says where a trained drafter is. For one from the hub, the folder's name is its commit."""
    place = "bundled" if folder.parent == BUNDLED else str(absolute(folder))
    with open_bytes(folder / WEIGHTS, "r") as file:
        return f"{place}, weights {hashlib.sha256(file.read()).hexdigest()[:16]}"


def has_its_checkpoints_shape(model: LoadedModel) -> bool:
    """Other weights may have replaced a checkpoint's, and so may another kind of verifier."""
    return config_of_verifier(model.verifier) == model.config


def design_of(model: LoadedModel) -> str:
    """Returns a description of a model's sizes and vocabulary, which fine-tuning keeps."""
    if config := config_of_verifier(model.verifier):
        return _design(config, model.tokenizer)
    shapes = repr([array.shape for array in jax.tree.leaves(model.verifier)])
    digest = hashlib.sha256(shapes.encode()).hexdigest()[:16]
    return f"{model.verifier.vocab_size}-{digest} {model.tokenizer.digest}"


def _design(config: ModelConfig, tokenizer: Tokenizer) -> str:
    return f"{_sizes_of(config)} {tokenizer.digest}"


def _sizes_of(config: ModelConfig) -> str:
    return "-".join(map(str, config.sizes))


def check_model(folder: Path, card: Card, model: LoadedModel) -> bool:
    """Returns whether a drafter was trained for these very weights.

    It refuses a model of another shape or vocabulary, and one that lacks what the drafter reads.
    """
    has_same_weights = card.fingerprint == model.identity.fingerprint
    # Only a checkpoint's weights imply its vocabulary. A user's verifier may even have no weights.
    if not (has_same_weights and config_of_verifier(model.verifier)):
        require(
            (card.design or _design_by_name(card.model)) == design_of(model),
            f"the drafter in {folder} was trained for {card.model} (weights {card.fingerprint}), "
            f"and {model.name} (weights {model.identity.fingerprint}) is not known to have that "
            "shape and vocabulary",
        )
    if card.source is not None:
        _check_offers(folder, card, card.source, model)
    return has_same_weights


def _check_offers(folder: Path, card: Card, source: dict[str, Any], model: LoadedModel) -> None:
    """Two verifiers with the same weights may still offer a drafter different things."""
    with explained(f"the drafter in {folder} is for sources that {model.name} cannot read"):
        ids: Any = jax.ShapeDtypeStruct((1, *source["shape"]), jnp.dtype(source["dtype"]))
        offers = Offers.of(model.verifier, Source(ids, jnp.ones(1, jnp.int32)))
    with explained(f"the card in {folder} is damaged: no network has the shape in it"):
        needs = module_of(card.kind, "network").needs(card.network)
    for name, needed, offered in zip(Offers._fields, needs, offers, strict=True):
        require(
            needed in (0, offered),
            f"the drafter in {folder} reads a verifier's {name} of width {needed}, and "
            f"{model.name} offers {f'a width of {offered}' if offered else 'none'}; "
            "train a new drafter for it",
        )


def _design_by_name(name: str) -> str | None:
    """Looks up a model's design, for a card of version 2, which stores only the model's name."""
    if not (Path(name).is_dir() or is_hub_id(name)):
        return None
    try:
        checkpoint = ConfigOnly(name)
        return _design(import_model(checkpoint)[0], load_tokenizer(checkpoint))
    except SpecDecError:
        return None


def _assistant(checkpoint: Checkpoint, model: LoadedModel) -> Drafters:
    require(
        load_tokenizer(checkpoint).digest == model.tokenizer.digest,
        f"{checkpoint.name} cannot draft for {model.name}, since their vocabularies differ",
    )
    # A drafter's rounding cannot change the output, so it takes the type that is fastest.
    kernels, (config, fetch) = kernels_of(model.verifier), import_model(checkpoint)
    dtype = "int8" if kernels.is_native else "bfloat16"
    smaller, identity = build_model(Builder(fetch, kernels, jnp.dtype(dtype)), config)
    place = f"commit {checkpoint.commit}" if checkpoint.commit else absolute(Path(checkpoint.name))
    origin = f"{place}, weights {identity.digest}"
    return Drafters(model, checkpoint.name, Assistant(smaller), origin)
