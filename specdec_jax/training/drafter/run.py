"""From source text to a saved drafter: distil, train, keep the best."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from specdec_jax.drafters.card import Card, holds_drafter, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.kinds import part, recorded_width
from specdec_jax.errors import flag, require
from specdec_jax.files.paths import Path
from specdec_jax.functional.policies import Drafts
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.batch import Batch
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.options.training import DrafterConfig
from specdec_jax.runtime import hosts
from specdec_jax.runtime.pairing import design_of
from specdec_jax.runtime.pretrained import Pretrained
from specdec_jax.sharding import Layout
from specdec_jax.training import records
from specdec_jax.training.checkpoints import has_checkpoint
from specdec_jax.training.data.corpus import Corpus
from specdec_jax.training.data.distill import distill
from specdec_jax.training.data.states import with_states
from specdec_jax.training.data.stream import Stream
from specdec_jax.training.drafter.adapt import adapted_network, check_start, warm_start
from specdec_jax.training.drafter.best import BestDrafter
from specdec_jax.training.records import OWN_DATA, RUN, Manifest
from specdec_jax.training.trainer import fit
from specdec_jax.training.update import Loss, Updater

_DISTILLING_SHARE = 0.45  # of a run's time
_SHORT_RUN = 30 * 60  # seconds; such a run cannot afford to compile for each length bucket


def train_drafter(config: DrafterConfig, started: float) -> str:
    """Trains or resumes the run, and gives a summary of it. `started` is by `time.monotonic`."""
    folder, consider_start = config.output, bool(config.start_from)
    resuming = has_checkpoint(folder)
    require(
        resuming or not holds_drafter(folder),
        f"{folder} holds a finished drafter with no checkpoints to train on from; "
        "give --output a new folder, and name this one in --start-from",
    )
    model = Pretrained.load(config.model, config.loading, bulk=True)
    config = config if resuming else warm_start(config, model)
    verifier, settings = model.verifier, config.settings | vars(model.identity)
    records.check(folder, RUN, settings)
    start = locate(config.start_from) if config.start_from and not resuming else None
    if start:
        check_start(start, config, model)

    data, manifest = _data(config, model, started)
    width = (
        recorded_width(manifest.kind, model.config.width) * manifest.states * config.READS_STATES
    )
    one_shape = (config.seconds or _SHORT_RUN) < _SHORT_RUN
    one_shape = records.recorded(folder, RUN).get("one_shape", one_shape and not resuming)
    start_token = model.policy(config.decoding).rules.start_token
    output_ids, paths = jax.device_get(verifier.output_ids), manifest.paths(data)
    corpus = Corpus(paths, verifier.vocab_size, start_token, config.seed, output_ids, one_shape)
    training, filled = part(config.kind, "training"), functools.partial(_filled, config, verifier)
    text = corpus.statistics(filled)
    if resuming:  # the checkpoint replaces every array
        shape = records.recorded(folder, RUN)["network"]
        build = Builder(random_weights(0), XlaKernels())
        network = part(config.kind, "network").build(build, shape, verifier.config)
    elif start:
        network = adapted_network(start, config, verifier, text)
    else:
        network = training.new_network(config, verifier, text)
    shape = dataclasses.asdict(network.config)
    record = settings | {"input": manifest.input, "network": shape, "one_shape": one_shape}
    hosts.once(lambda: records.write(folder, RUN, record))

    layout = Layout(model.layout.mesh, over_data=config.shard_weights)
    design, fingerprint = design_of(model.config, model.tokenizer), model.identity.fingerprint
    card = Card(config.kind, config.model, fingerprint, config.prefix, shape, design=design)
    kept = BestDrafter(config, card, model, corpus, width, filled)
    updater = Updater(config, layout, network, loss_of(config, text.frequencies), verifier)
    stream = Stream(corpus, config, layout, width)
    state = fit(config, updater, stream, kept.consider, consider_start, started)
    copying = kept.measure(CopyDrafter(config.block_size)).tokens_per_step
    advice = f"decode with --drafter {folder}; the folders inside it are needed only to train on"
    if kept.best <= 1.05 * copying:
        advice = "it is no better than `copy`, so use that, or train for longer or on more text"
    return (
        f"trained on {corpus.lines} lines for {state.steps} steps "
        f"({(state.setup + state.seconds) / 60:.1f} min); the best drafter gives {kept.best:.2f} "
        f"tokens per step on {len(corpus.held_out)} held-out lines at "
        f"{Drafts(kept.tree_size or config.block_size, bool(kept.tree_size))}, "
        f"and `copy` gives {copying:.2f}\n{advice}"
    )


def loss_of(config: DrafterConfig, frequencies: np.ndarray) -> Loss:
    def loss(network: Any, verifier: Any, batch: Batch, *rest: Any) -> Any:
        own, batch = part(config.kind, "training").loss, _filled(config, verifier, batch)
        return own(config, frequencies, network, verifier, batch, *rest)

    return loss


def _filled(config: DrafterConfig, verifier: Any, batch: Batch) -> Batch:
    """With the verifier's states, if the drafter reads them and they are not stored."""
    return with_states(verifier, batch) if config.READS_STATES and not batch.shape.width else batch


def _data(config: DrafterConfig, model: Pretrained, started: float) -> tuple[Path, Manifest]:
    if config.distilled is None:
        folder = config.output / OWN_DATA
        deadline = config.seconds and started + _DISTILLING_SHARE * config.seconds
        return folder, distill(config, model, filter(None, config.rows), folder, deadline)
    folder, manifest = config.distilled, Manifest.read(config.distilled)
    identity = model.identity
    theirs, ours = manifest.digest or manifest.fingerprint, identity.digest
    require(
        theirs in (identity.digest, identity.fingerprint),
        f"the data in {folder} was distilled from {manifest.model} (weights {theirs}), "
        f"not from {config.model} (weights {ours})",
    )
    for name in Manifest.SETTINGS:
        require(
            getattr(config, name) == getattr(manifest, name),
            f"{flag(name)} is {getattr(config, name)!r}, "
            f"but the data in {folder} was distilled with {getattr(manifest, name)!r}",
        )
    records.check(config.output, RUN, {"input": manifest.input})
    return folder, manifest
