"""A run's state, and the Orbax checkpoints that it resumes from."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from specdec_jax.data.paths import Path
from specdec_jax.errors import explained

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
    seconds: float = 0.0


def has_checkpoint(run: Path) -> bool:
    """A save that was cut short does not count."""
    return bool(ocp.utils.checkpoint_steps(run / _FOLDER))


class Checkpoints:
    """Holds the last two states, each as a flat table of named arrays that any mesh can read."""

    def __init__(self, manager: ocp.CheckpointManager):
        self._manager = manager

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Path) -> Iterator["Checkpoints"]:
        """Leaving waits for a save that is under way, whatever the reason for leaving."""
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        handler = ocp.StandardCheckpointHandler()
        folder = run.resolve() / _FOLDER
        with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as manager:
            yield cls(manager)

    def save(self, state: RunState) -> None:
        """Returns once the arrays have left the devices, and writes them meanwhile."""
        self._manager.save(state.steps, args=ocp.args.StandardSave(_named(vars(state))))

    def discard(self, steps: int) -> None:
        """Falls back from the checkpoint of this step, if there is one and an earlier one."""
        self._manager.wait_until_finished()
        if steps in sorted(self._manager.all_steps())[1:]:
            self._manager.delete(steps)

    def shapes(self) -> dict[str, Any]:
        """What the latest checkpoint holds."""
        with explained(f"cannot read the checkpoint in {self._manager.directory}"):
            return dict(self._manager.item_metadata(self._manager.latest_step()).tree)

    def resume(self, fresh: RunState, accumulate: int) -> RunState:
        """The latest state, sharded as `fresh` is. In a new run `fresh` is the first checkpoint."""
        step = self._manager.latest_step()
        if step is None:
            self.save(fresh)
            self._manager.wait_until_finished()
            return fresh
        stored = self.shapes()
        with explained(f"the checkpoint in {self._manager.directory} does not fit the run"):
            trees = {"trained": fresh.trained, "frozen": fresh.frozen, "moments": fresh.moments}
            averaged = any(name.startswith("average.") for name in stored)
            trees["average"] = fresh.trained if averaged else None
            wanted = {name: np.zeros(part.shape, part.dtype) for name, part in stored.items()}
            wanted |= jax.tree.map(ocp.utils.to_shape_dtype_struct, _named(trees))
            for array in jax.tree.leaves(trees):  # or both states would have to fit
                array.delete()
            saved = self._manager.restore(step, args=ocp.args.StandardRestore(wanted))
            arrays = [saved[name] for name in _named(trees)]
            return RunState(
                **jax.tree.unflatten(jax.tree.structure(trees), arrays),
                # Format 1 has none of these three.
                key=saved.get("key", fresh.key),
                averaged=int(saved.get("averaged", 0)),
                position=int(saved.get("position", step * accumulate)),
                steps=step,
                seconds=float(saved["seconds"]),
            )


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
