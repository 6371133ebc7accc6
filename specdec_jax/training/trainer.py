"""The Optax loop, with checkpoints to resume from."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import Array
from tqdm.auto import tqdm

from specdec_jax.drafters.block_network import BlockConfig, BlockNetwork
from specdec_jax.errors import explained, require
from specdec_jax.kernels.xla import XlaKernels
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.corpus import Batch, Corpus
from specdec_jax.training.objective import block_loss

_CHECKPOINT_SECONDS = 60
_WARMUP = 0.03  # of the budget; then the learning rate falls in a line to zero
_CALIBRATION_SENTENCES = 256


@dataclasses.dataclass
class Spent:
    steps: int = 0
    seconds: float = 0.0


class _Carry(NamedTuple):
    trained: nnx.State
    frozen: nnx.State
    moments: optax.OptState


def new_network(config: TrainConfig, verifier: EncoderDecoder, corpus: Corpus) -> BlockNetwork:
    """Random weights, with the shortlist and the input statistics of this corpus."""
    shortlist = corpus.frequent_tokens(config.shortlist)
    shape = BlockConfig(
        verifier_width=verifier.config.width,
        block_size=config.block_size,
        shortlist=len(shortlist),
        width=config.width,
        depth=config.depth,
        heads=config.heads,
        mlp_dim=config.mlp_dim,
    )
    # Only the XLA kernels have gradients.
    network = BlockNetwork(Builder(random_weights(config.seed, gain=0.5), XlaKernels()), shape)
    network.shortlist[...] = jax.device_put(shortlist)
    picks = np.unique(np.linspace(0, len(corpus) - 1, _CALIBRATION_SENTENCES, dtype=int))
    sentences = [corpus[index] for index in picks]
    network.memory.calibrate(np.concatenate([s.memory[:64] for s in sentences]))
    network.states.calibrate(np.concatenate([s.states[:64] for s in sentences]))
    network.embedding.calibrate(np.asarray(verifier.embedding.rows(network.shortlist[...])))
    network.output.calibrate(np.asarray(verifier.output_matrix.rows(network.shortlist[...])))
    return network


def fit(
    config: TrainConfig,
    network: BlockNetwork,
    verifier: EncoderDecoder,
    corpus: Corpus,
    folder: Path,
) -> Spent:
    """Trains `network` in place until the budget is spent, resuming from `folder`."""
    graph, trained, frozen = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
    optimizer = _optimizer()

    def update(
        carry: _Carry, verifier: EncoderDecoder, batch: Batch, rate: float
    ) -> tuple[_Carry, Array, Array]:
        def loss_of(trained: nnx.State) -> tuple[Array, Array]:
            return block_loss(nnx.merge(graph, trained, carry.frozen), verifier, batch)

        (loss, passed), gradients = jax.value_and_grad(loss_of, has_aux=True)(carry.trained)
        changes, moments = optimizer.update(gradients, carry.moments, carry.trained)
        trained = optax.apply_updates(carry.trained, optax.tree.scale(rate, changes))
        return _Carry(trained, carry.frozen, moments), loss, passed

    step = jax.jit(update, donate_argnums=0)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        carry, spent = _restore(manager, _Carry(trained, frozen, optimizer.init(trained)))
        began, saved = time.monotonic() - spent.seconds, spent.seconds
        layout = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
        share = config.spent(spent.steps, spent.seconds)
        with tqdm(desc="training", total=1, initial=min(share, 1), bar_format=layout) as bar:
            while share < 1:
                # The data depends on the step alone, so a resumed run goes on where it stopped.
                random = np.random.default_rng([config.seed, spent.steps])
                batch = corpus.sample(random, config.batch_size, config.blocks, config.block_size)
                rate = config.learning_rate * min(share / _WARMUP + 0.01, 1 - share)
                carry, loss, passed = step(carry, verifier, batch, rate)
                require(
                    math.isfinite(loss),
                    f"the loss is {loss} at step {spent.steps}; try a lower --learning-rate",
                )
                spent = Spent(spent.steps + 1, time.monotonic() - began)
                share = config.spent(spent.steps, spent.seconds)
                if share >= 1 or spent.seconds - saved > _CHECKPOINT_SECONDS:
                    _save(manager, carry, spent)
                    saved = spent.seconds
                status = f"step {spent.steps}, loss {loss:.2f}, drafts passed {passed:.2f}"
                bar.set_postfix_str(status, refresh=False)
                bar.update(min(share, 1) - bar.n)
    nnx.update(network, carry.trained, carry.frozen)
    return spent


def _optimizer() -> optax.GradientTransformation:
    """Muon for matrices and Adam for the rest, which learns far more in a minute than Adam alone.

    Its learning rate is 1: the schedule may follow the clock, so `fit` scales the updates.
    """
    muon = optax.contrib.muon(1.0, beta=0.9, weight_decay=0.01, consistent_rms=0.2, adam_b2=0.98)
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _save(manager: ocp.CheckpointManager, carry: _Carry, spent: Spent) -> None:
    # Copies, because the save is asynchronous and the next step reuses these buffers.
    arrays = {name: np.array(leaf) for name, leaf in _named(carry).items()}
    manager.save(spent.steps, args=ocp.args.StandardSave(arrays | dataclasses.asdict(spent)))


def _restore(manager: ocp.CheckpointManager, fresh: _Carry) -> tuple[_Carry, Spent]:
    if manager.latest_step() is None:
        return fresh, Spent()
    with explained(f"cannot read the checkpoint in {manager.directory}"):
        saved = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())
        carry = jax.tree.unflatten(
            jax.tree.structure(fresh), [saved[name] for name in _named(fresh)]
        )
    return jax.device_put(carry), Spent(int(saved["steps"]), float(saved["seconds"]))
