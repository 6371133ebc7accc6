"""A run's state, and the Orbax checkpoints that it resumes from."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from specdec_jax.errors import explained

_FOLDER = "checkpoints"


@dataclasses.dataclass
class RunState:
    trained: nnx.State
    frozen: nnx.State
    moments: optax.OptState
    average: nnx.State | None = None  # of `trained`, at `averaged` times near the end
    averaged: int = 0
    steps: int = 0
    seconds: float = 0.0

    def snapshot(self) -> dict[str, np.ndarray]:
        """Copies of its arrays by name: the next update reuses their buffers."""
        return {name: np.array(leaf) for name, leaf in _named(vars(self)).items()}


def has_checkpoint(run: Path) -> bool:
    """A save that was cut short leaves a folder whose name is not a bare number."""
    return any(path.name.isdigit() for path in (run / _FOLDER).glob("*"))


class Checkpoints:
    """Holds the latest state alone, as a flat table of named arrays."""

    def __init__(self, manager: ocp.CheckpointManager):
        self._manager = manager

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Path) -> Iterator["Checkpoints"]:
        """Leaving waits for a save that is under way, whatever the reason for leaving."""
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        with ocp.CheckpointManager(run.resolve() / _FOLDER, options=options) as manager:
            yield cls(manager)

    def save(self, arrays: dict[str, np.ndarray]) -> None:
        self._manager.save(int(arrays["steps"]), args=ocp.args.StandardSave(arrays))

    def latest(self) -> dict[str, Any]:
        with explained(f"cannot read the checkpoint in {self._manager.directory}"):
            step = self._manager.latest_step()
            return self._manager.restore(step, args=ocp.args.StandardRestore())

    def resume(self, fresh: RunState) -> RunState:
        """The latest state or, in a new run, `fresh`, which becomes the first checkpoint."""
        step = self._manager.latest_step()
        if step is None:
            self.save(fresh.snapshot())
            self._manager.wait_until_finished()
            return fresh
        saved = self.latest()
        with explained(f"the checkpoint in {self._manager.directory} does not fit the run"):
            averaged = int(saved.get("averaged", 0))  # format 1 did not average
            trees = {"trained": fresh.trained, "frozen": fresh.frozen, "moments": fresh.moments}
            trees["average"] = fresh.trained if averaged else None
            arrays = [jax.device_put(saved[name]) for name in _named(trees)]
            trees = jax.tree.unflatten(jax.tree.structure(trees), arrays)
            return RunState(**trees, averaged=averaged, steps=step, seconds=float(saved["seconds"]))


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
