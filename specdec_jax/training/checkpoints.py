"""A run's state, and the Orbax checkpoints that it resumes from."""

import contextlib
import dataclasses
import functools
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from specdec_jax.errors import SpecDecError, explained
from specdec_jax.files.paths import Path, absolute

_FOLDER = "checkpoints"


@dataclasses.dataclass
class RunState:
    trained: nnx.State
    frozen: nnx.State
    moments: optax.OptState
    key: np.ndarray  # the run's random key; each update folds its number into it
    average: nnx.State | None = None  # of `trained`, at `averaged` times near the end
    averaged: int = 0
    steps: int = 0
    position: int = 0  # the batches used
    seconds: float = 0.0  # of updating, from the second update on
    setup: float = 0.0  # the seconds before that: loading, distilling and compiling


def has_checkpoint(run: Path) -> bool:
    """Whether the run has a whole checkpoint. A save that was cut short is not one."""
    return bool(ocp.utils.checkpoint_steps(run / _FOLDER))


class Checkpoints:
    """Holds the last two states, each as a flat table of named arrays that any mesh can read."""

    def __init__(self, manager: ocp.CheckpointManager):
        self._manager = manager

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Path) -> Iterator["Checkpoints"]:
        """On any exit, it waits for a save that is under way."""
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        handler, folder = ocp.StandardCheckpointHandler(), absolute(run) / _FOLDER
        with _no_tracebacks():
            with explained(f"cannot open the checkpoints in {folder}"):
                manager = ocp.CheckpointManager(folder, options=options, item_handlers=handler)
            checkpoints = cls(manager)
            try:
                yield checkpoints
            finally:
                with checkpoints._writing():
                    manager.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        """A save goes on in the background, so its error comes out of a later call."""
        return explained(
            f"cannot write a checkpoint in {self._manager.directory}; the same command resumes "
            "from the one before. The cause"
        )

    def save(self, state: RunState) -> None:
        """Returns once the arrays have left the devices, and writes them meanwhile."""
        with self._writing():
            self._manager.save(state.steps, args=ocp.args.StandardSave(_named(vars(state))))

    def _wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def discard(self, steps: int) -> None:
        """Deletes this step's checkpoint, unless it is the oldest."""
        self._wait()
        if steps in sorted(self._manager.all_steps())[1:]:
            self._manager.delete(steps)

    def resume(self, fresh: RunState) -> RunState:
        """The latest state that can be read, sharded as `fresh` is. A new run saves `fresh`."""
        steps = sorted(self._manager.all_steps())
        if not steps:
            self.save(fresh)
            self._wait()
            return fresh
        arrays = {"trained": fresh.trained, "frozen": fresh.frozen, "moments": fresh.moments}
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, arrays)
        for array in jax.tree.leaves(arrays):  # or memory would have to hold both states
            array.delete()
        try:
            return self._restored(steps[-1], shapes)
        except SpecDecError as error:
            if len(steps) == 1:
                raise
            state = self._restored(steps[-2], shapes)
            warnings.warn(f"{error}; going on from step {steps[-2]}", stacklevel=2)
            self._manager.delete(steps[-1])
            return state

    def _restored(self, step: int, shapes: dict[str, Any]) -> RunState:
        try:
            stored = dict(self._manager.item_metadata(step).tree)
            averaged = any(name.startswith("average.") for name in stored)
            trees = shapes | {"average": shapes["trained"] if averaged else None}
            wanted = {name: np.zeros(part.shape, part.dtype) for name, part in stored.items()}
            restore = ocp.args.StandardRestore(wanted | _named(trees))
            saved = self._manager.restore(step, args=restore)
            arrays = [saved[name] for name in _named(trees)]
        except Exception as error:  # Orbax's and TensorStore's own words would not help
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise SpecDecError(
                f"the checkpoint {self._manager.directory / str(step)} cannot be read: "
                "it is cut short, damaged or another run's"
            ) from error
        return RunState(
            **jax.tree.unflatten(jax.tree.structure(trees), arrays),
            key=saved["key"],
            averaged=int(saved["averaged"]),
            position=int(saved["position"]),
            steps=step,
            seconds=float(saved["seconds"]),
            setup=float(saved.get("setup", 0)),  # version 2 did not count it
        )


@contextlib.contextmanager
def _no_tracebacks() -> Iterator[None]:
    """Orbax logs a failure from each of its threads, and then raises it where we report it."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels, hook = [logger.level for logger in loggers], threading.excepthook

    def unless_orbax(event: threading.ExceptHookArgs) -> None:
        if not type(event.thread).__module__.startswith("orbax"):
            hook(event)

    unraisable = sys.unraisablehook
    threading.excepthook = unless_orbax
    sys.unraisablehook = functools.partial(_unless_late, unraisable)
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        threading.excepthook = hook
    # After a failure the rest stay quiet, since the save's other writes report theirs later.
    sys.unraisablehook = unraisable
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def _unless_late(hook: Callable[[Any], object], event: Any) -> None:
    """The other writes of a failed save end later, and find that nobody waits for them."""
    if str(event.exc_value) != "Event loop is closed":
        hook(event)


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            leaf if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else np.asarray(leaf)
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
