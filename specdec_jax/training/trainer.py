"""The training loop: what happens at which point of the budget."""

import contextlib
import math
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from specdec_jax.drafters.storage import Network
from specdec_jax.errors import require
from specdec_jax.training.batch import Batch
from specdec_jax.training.checkpoints import Checkpoints, RunState
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.corpus import Corpus
from specdec_jax.training.optimizer import learning_rate
from specdec_jax.training.replay import Acceptance
from specdec_jax.training.update import Updater

_CHECKPOINT_SECONDS = 60
_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


def fit(
    config: TrainConfig,
    updater: Updater,
    corpus: Corpus,
    judge: Callable[[Network], Acceptance],
) -> RunState:
    """Trains until the budget is spent, resuming if it can. `judge` sees each candidate."""

    def draw(step: int) -> list[Batch]:
        # The data depends on the step alone, so a resumed run goes on where it stopped.
        random = np.random.default_rng([config.seed, step])
        return [corpus.sample(random, config) for _ in range(config.accumulate)]

    def evaluate(averaged: bool = False) -> None:
        weights = state.average if averaged and state.average else state.trained
        acceptance = judge(updater.network(weights, state.frozen))
        _log(board, state.steps, "average" if averaged else "held_out", acceptance)

    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints.open(config.output))
        state = checkpoints.resume(updater.first_state())
        log_folder = str(config.output.resolve() / "tensorboard")
        board = stack.enter_context(SummaryWriter(log_folder, purge_step=state.steps + 1))
        if config.start_from and not state.steps:
            evaluate()  # so that the result is never worse than the start
        began, saved = time.monotonic() - state.seconds, state.seconds
        share, batches = config.spent(state.steps, state.seconds), draw(state.steps)
        bar = stack.enter_context(tqdm(desc="training", total=1, initial=share, bar_format=_BAR))
        unproven = None  # a checkpoint is written only once its weights have given a finite loss
        while share < 1:
            pending = updater.step(state, batches, share)
            batches = draw(state.steps)  # while the device works
            loss = float(pending)
            require(
                math.isfinite(loss),
                f"the loss is {loss} at step {state.steps}; the last good checkpoint is kept, "
                "so run the command again with a lower --learning-rate",
            )
            if unproven:
                checkpoints.save(unproven)
                unproven = None
            board.add_scalar("train/loss", loss, state.steps)
            board.add_scalar("train/learning_rate", learning_rate(config, share), state.steps)
            state.seconds = time.monotonic() - began
            before, share = share, config.spent(state.steps, state.seconds)
            _average(state, config.average, before, share)
            if share < 1 and _marks(share, config.evaluations) > _marks(before, config.evaluations):
                evaluate()
            if share == 1:
                checkpoints.save(state.snapshot())
            elif state.seconds - saved > _CHECKPOINT_SECONDS:
                unproven, saved = state.snapshot(), state.seconds
            bar.set_postfix_str(f"step {state.steps}, loss {loss:.2f}", refresh=False)
            bar.update(share - bar.n)
        evaluate()
        if state.averaged > 1:
            evaluate(averaged=True)
    return state


def _marks(share: float, count: int) -> int:
    """How many of `count` evenly spaced marks lie in this share of the budget."""
    return int(share * count + 1e-9)  # 0.29 * 100 is under 29


def _average(state: RunState, count: int, before: float, share: float) -> None:
    """Keeps the mean of the weights at the last `count` hundredths of the budget."""
    if _marks(share, 100) <= 100 - count or count == 1:
        state.average, state.averaged = None, 0  # there is one if the budget was raised
    elif _marks(share, 100) > _marks(before, 100):
        state.averaged += 1
        earlier = state.average or jax.tree.map(jnp.zeros_like, state.trained)
        state.average = optax.incremental_update(state.trained, earlier, 1 / state.averaged)


def _log(board: SummaryWriter, step: int, name: str, acceptance: Acceptance) -> None:
    board.add_scalar(f"{name}/tokens_per_step", acceptance.tokens_per_step, step)
    for position, share in enumerate(acceptance.by_position, 1):
        board.add_scalar(f"{name}/accepted_{position:02}", share, step)
    board.flush()
    shares = " ".join(f"{share:.0%}" for share in acceptance.by_position)
    figures = f"{acceptance.tokens_per_step:.2f} tokens per step; accepted by position: {shares}"
    tqdm.write(f"step {step}, {name.replace('_', ' ')}: {figures}", file=sys.stderr)
