"""The training loop: what happens at which point of the budget."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from specdec_jax import hosts
from specdec_jax.errors import SpecDecError, if_out_of_memory
from specdec_jax.training.checkpoints import Checkpoints, RunState
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.monitor import Figures, Monitor
from specdec_jax.training.optimizer import learning_rate
from specdec_jax.training.stream import Stream
from specdec_jax.training.update import Updater

_LESS_MEMORY = (
    "in a new folder, lower --batch-tokens and raise --accumulate; or give --shard-weights"
)


def fit(
    config: TrainConfig,
    updater: Updater,
    stream: Stream,
    judge: Callable[[Any], Figures],
    judge_start: bool,
) -> RunState:
    """Trains until the budget is spent, resuming if it can.

    `judge` sees each candidate. With `judge_start` the first weights are one, so that the result is
    never worse than they are.
    """

    def evaluate(averaged: bool = False) -> None:
        weights = state.average if averaged and state.average else state.trained
        figures = judge(updater.network(weights, state.frozen))
        monitor.measured(state.steps, "average" if averaged else "held_out", figures)

    with contextlib.ExitStack() as stack:
        stack.enter_context(if_out_of_memory(_LESS_MEMORY))
        terminated = stack.enter_context(_deferred(signal.SIGTERM))
        checkpoints = stack.enter_context(Checkpoints.open(config.output))
        state = checkpoints.resume(updater.first_state())
        share = config.spent(state.steps, state.seconds)
        monitor = stack.enter_context(Monitor.open(config.output, state.steps, share))
        batches = stack.enter_context(stream.open(state.position))
        if judge_start and not state.steps:
            evaluate()
        began, saved = time.monotonic() - state.seconds, state.seconds
        while share < 1:
            rate = learning_rate(config, share)
            drawn = list(itertools.islice(batches, config.accumulate))
            loss = float(updater.step(state, drawn, share))
            if not math.isfinite(loss):
                checkpoints.discard(state.steps - 1)  # the weights that gave this loss
                raise SpecDecError(
                    f"the loss is {loss} at step {state.steps}; the last good checkpoint is kept, "
                    "so run the command again with a lower --learning-rate"
                )
            # Hosts must act alike, so they share one clock and one signal.
            clock = time.monotonic() - began
            state.seconds, stopping = hosts.highest([clock, terminated.is_set()]).tolist()
            before, share = share, config.spent(state.steps, state.seconds)
            monitor.updated(state.steps, share, loss, rate)
            _average(state, config.average, before, share)
            if share < 1 and _marks(share, config.evaluations) > _marks(before, config.evaluations):
                evaluate()
            if stopping or share == 1 or state.seconds - saved > config.checkpoint_seconds:
                checkpoints.save(state)
                monitor.flush()
                saved = state.seconds
            if stopping:
                monitor.say(f"terminated: saving step {state.steps}; the same command resumes it")
                raise SystemExit(128 + signal.SIGTERM)
        evaluate()
        if state.averaged > 1:
            evaluate(averaged=True)
        if hosts.highest(terminated.is_set()):
            raise SystemExit(128 + signal.SIGTERM)
    return state


@contextlib.contextmanager
def _deferred(number: signal.Signals) -> Iterator[threading.Event]:
    """Notes a signal instead of acting on it."""
    received = threading.Event()
    earlier = signal.signal(number, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(number, earlier)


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
