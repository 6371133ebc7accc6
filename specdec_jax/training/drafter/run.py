"""From source text to a saved drafter: distil, train, keep the best."""

import dataclasses
import functools

import jax

from specdec_jax import hosts
from specdec_jax.data.paths import Path
from specdec_jax.drafters.card import Card, holds_drafter, locate
from specdec_jax.drafters.kinds import config_of, part, recorded_width
from specdec_jax.errors import flag, require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.pretrained import Pretrained
from specdec_jax.sharding import Layout
from specdec_jax.training import records
from specdec_jax.training.checkpoints import has_checkpoint
from specdec_jax.training.data.corpus import Corpus
from specdec_jax.training.data.distill import distill
from specdec_jax.training.data.stream import Stream
from specdec_jax.training.drafter.adapt import adapted_network, check_start
from specdec_jax.training.drafter.best import BestDrafter
from specdec_jax.training.records import OWN_DATA, RUN, Manifest
from specdec_jax.training.trainer import fit
from specdec_jax.training.update import Updater
from specdec_jax.training_options import DrafterConfig


def train_drafter(config: DrafterConfig) -> str:
    """Trains or resumes the run, and gives a summary of it."""
    folder = config.output
    resuming = has_checkpoint(folder)
    require(
        resuming or not holds_drafter(folder),
        f"{folder} holds a finished drafter with no checkpoints to train on from; "
        "give --output a new folder, and name this one in --start-from",
    )
    model = Pretrained.load(config.model, config.loading, bulk=True)
    verifier, settings = model.verifier, config.settings | vars(model.identity)
    records.check(folder, RUN, settings)
    start = locate(config.start_from) if config.start_from and not resuming else None
    if start:
        check_start(start, config, model.identity.fingerprint)

    data, manifest = _data(config, model)
    start_token = model.policy(config.decoding).rules.start_token
    output_ids = jax.device_get(verifier.output_ids)
    corpus = Corpus(manifest.paths(data), verifier.vocab_size, start_token, config.seed, output_ids)
    training, text = part(config.kind, "training"), corpus.statistics()
    if resuming:  # the checkpoint replaces every array
        shape = records.recorded(folder, RUN)["network"]
        build = Builder(random_weights(0), XlaKernels())
        network = part(config.kind, "network").build(build, shape, verifier.config)
    elif start:
        network = adapted_network(start, config, verifier, text)
    else:
        network = training.new_network(config, verifier, text)
    shape = dataclasses.asdict(network.config)
    record = settings | {"input": manifest.input, "network": shape}
    hosts.once(lambda: records.write(folder, RUN, record))

    layout = Layout(model.layout.mesh, over_data=config.shard_weights)
    loss = functools.partial(training.loss, config, text.frequencies)
    width = recorded_width(config.kind, model.config.width)
    card = Card(config.kind, config.model, model.identity.fingerprint, config.prefix, shape)
    kept = BestDrafter(config, card, model, corpus, width)
    updater = Updater(config, layout, network, loss, verifier)
    stream = Stream(corpus, config, layout, width)
    state = fit(config, updater, stream, kept.consider, consider_start=bool(config.start_from))
    return (
        f"trained on {corpus.lines} lines for {state.steps} steps "
        f"({state.seconds / 60:.1f} min); the best drafter gives {kept.best:.2f} "
        f"tokens per step on {len(corpus.held_out)} held-out lines at k={config.block_size}\n"
        f"decode with --drafter {folder}; the folders inside it are needed only to train on"
    )


def _data(config: DrafterConfig, model: Pretrained) -> tuple[Path, Manifest]:
    if config.distilled is None:
        folder = config.output / OWN_DATA
        return folder, distill(config, model, filter(None, config.rows), folder)
    folder, manifest = config.distilled, Manifest.read(config.distilled)
    identity = model.identity
    theirs, ours = manifest.digest or manifest.fingerprint, identity.digest
    require(
        theirs in (identity.digest, identity.fingerprint),
        f"the data in {folder} was distilled from {manifest.model} (weights {theirs}), "
        f"not from {config.model} (weights {ours})",
    )
    require(
        config_of(manifest.kind).READS_STATES or not config.READS_STATES,
        f"the data in {folder} lacks the model's states, which an attached drafter reads; "
        "distil it with --kind attached",
    )
    for name in Manifest.SETTINGS:
        require(
            getattr(config, name) == getattr(manifest, name),
            f"{flag(name)} is {getattr(config, name)!r}, "
            f"but the data in {folder} was distilled with {getattr(manifest, name)!r}",
        )
    records.check(config.output, RUN, {"input": manifest.input})
    return folder, manifest
