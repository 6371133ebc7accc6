"""From source text to a saved drafter: distil, train, keep the best."""

import dataclasses
import functools
from pathlib import Path

from specdec_jax.data.text import open_rows
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.drafters.card import Card, holds_drafter, locate
from specdec_jax.drafters.storage import (
    build_network,
)
from specdec_jax.errors import require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.training import attached, independent, records
from specdec_jax.training.adapt import adapted_network, check_start
from specdec_jax.training.checkpoints import has_checkpoint
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.corpus import Corpus
from specdec_jax.training.distill import distill
from specdec_jax.training.judge import Judge
from specdec_jax.training.records import OWN_DATA, RUN, Manifest
from specdec_jax.training.trainer import fit
from specdec_jax.training.update import Updater
from specdec_jax.training.upgrade import upgrade_run

_RECIPES = {"attached": attached, "independent": independent}
# Paths are not recorded: the model and the input are known by their content.
_PATHS = ("output", "input", "distilled", "start_from", "field")
# These may differ when a run resumes. The network's shape follows from the rest.
_FREE = (
    "model",
    "network",
    "minutes",
    "steps",
    "learning_rate",
    "distill_batch_size",
    "evaluations",
)


@dataclasses.dataclass(frozen=True)
class Report:
    lines: int
    held_out: int
    steps: int
    seconds: float
    tokens_per_step: float


def train(config: TrainConfig) -> Report:
    folder = config.output
    records.require_ours(folder, RUN.file, OWN_DATA)
    resuming = has_checkpoint(folder)
    require(
        resuming or not holds_drafter(folder),
        f"{folder} holds a finished drafter with no checkpoints to train on from; "
        "give --output a new folder, and name this one in --start-from",
    )
    model = Pretrained.load(config.model)
    verifier, fingerprint = model.verifier, model.verifier.fingerprint()
    settings = {name: value for name, value in vars(config).items() if name not in _PATHS}
    settings["fingerprint"] = fingerprint
    records.check(folder, RUN, settings, _FREE)
    start = locate(config.start_from) if config.start_from and not resuming else None
    if start:
        check_start(start, config, fingerprint)

    data, manifest = _data(config, model, fingerprint)
    start_token = model.default_rules.start_token
    corpus = Corpus(manifest.paths(data), verifier.vocab_size, start_token, config.seed)
    recipe = _RECIPES[config.kind]
    if resuming:  # the checkpoint replaces every array
        shape = records.recorded(folder, RUN)["network"]
        build = Builder(random_weights(0), XlaKernels())
        network = build_network(build, config.kind, shape, verifier.config)
    elif start:
        network = adapted_network(start, verifier, corpus)
    else:
        network = recipe.new_network(config, verifier, corpus)
    shape = dataclasses.asdict(network.config)
    records.claim(folder, RUN, settings | {"input": manifest.input, "network": shape}, _FREE)

    card = Card(config.kind, config.model, fingerprint, config.prefix, shape)
    updater = Updater(config, network, verifier, functools.partial(recipe.loss, config, corpus))
    judge = Judge(folder, card, verifier, model.rules(config.decoding), corpus, config.num_beams)
    state = fit(config, updater, corpus, judge.consider)
    return Report(corpus.lines, len(corpus.held_out), state.steps, state.seconds, judge.best)


def _data(config: TrainConfig, model: Pretrained, fingerprint: str) -> tuple[Path, Manifest]:
    if config.distilled is None:
        with open_rows(config.input, config.field) as rows:
            texts = upgrade_run(config.output, filter(None, rows), model.verifier.config.width)
            folder = config.output / OWN_DATA
            return folder, distill(config, model, texts, folder)
    folder, manifest = config.distilled, Manifest.read(config.distilled)
    require(
        manifest.fingerprint == fingerprint,
        f"the data in {folder} was distilled from {manifest.model} (weights "
        f"{manifest.fingerprint}), not from {config.model} (weights {fingerprint})",
    )
    require(
        manifest.kind in ("attached", config.kind),
        f"the data in {folder} lacks the model's states, which an attached drafter reads; "
        "distil it with --kind attached",
    )
    for name in Manifest.SETTINGS:
        require(
            getattr(config, name) == getattr(manifest, name),
            f"--{name.replace('_', '-')} is {getattr(config, name)!r}, "
            f"but the data in {folder} was distilled with {getattr(manifest, name)!r}",
        )
    records.check(config.output, RUN, {"input": manifest.input}, free=())
    return folder, manifest
