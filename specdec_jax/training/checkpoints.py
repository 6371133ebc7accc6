"""A run's state, and the Orbax checkpoints that it resumes from."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from specdec_jax.engine import hosts
from specdec_jax.errors import SpecDecError, explained, first_line, warn
from specdec_jax.files.paths import Path, absolute, is_remote
from specdec_jax.job.progress import say
from specdec_jax.training.migrations import checkpoint_sources
from specdec_jax.training.orbax_logging import silence_orbax

_FOLDER, _SET_ASIDE_FOLDER = "checkpoints", "unreadable-checkpoints"
_RETRY_PAUSES = (0.5, 2.0)  # These are the seconds to wait before each further attempt to read.


class CheckpointWriteError(SpecDecError):
    """A checkpoint could not be saved."""


@dataclasses.dataclass
class RunState:
    """Everything that a checkpoint holds, from which a run can resume."""

    trained: nnx.State
    frozen: nnx.State
    moments: optax.OptState
    key: np.ndarray
    """The run's random key. Each update folds its own number into it."""
    average: nnx.State | None = None
    """The mean of `trained` at several points near the end of the run."""
    averaged: int = 0
    """The number of those points so far."""
    steps: int = 0
    position: int = 0
    """The number of batches that have been used."""
    seconds: float = 0.0
    """The time spent on updates, from the second update on."""
    setup: float = 0.0
    """The seconds before that, which went into loading, distilling and compiling."""
    baseline: float = math.nan
    """The held-out metric of the weights that the run started from, if they were measured."""


def has_checkpoint(run: Path) -> bool:
    """Returns whether the run has a complete checkpoint. A save that was cut short is not one."""
    return bool(ocp.utils.checkpoint_steps(run / _FOLDER))


class Checkpoints:
    """Holds the last two states, each as a flat table of named arrays that any mesh can read."""

    def __init__(self, manager: ocp.CheckpointManager):
        self._manager = manager

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Path) -> Iterator["Checkpoints"]:
        """Opens a run's checkpoints. On any exit, it waits for a save that is under way."""
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        handler, folder = ocp.StandardCheckpointHandler(), absolute(run) / _FOLDER
        with contextlib.ExitStack() as stack:
            restore_logging = silence_orbax()
            stack.callback(restore_logging)
            with explained(f"cannot open the checkpoints in {folder}"):
                manager = ocp.CheckpointManager(folder, options=options, item_handlers=handler)
            checkpoints = cls(manager)
            stack.callback(checkpoints._close)
            yield checkpoints

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Explains a failed save. Saving is asynchronous, so a later call raises its error."""
        try:
            yield
        except Exception as error:
            raise CheckpointWriteError(
                f"cannot write a checkpoint in {self._manager.directory}; the same command resumes "
                f"from the one before. The cause: {first_line(error)}"
            ) from error

    def save(self, state: RunState) -> None:
        """Returns once the arrays have left the devices, and writes them in the background."""
        with self._writing():
            self._manager.save(state.steps, args=ocp.args.StandardSave(_named(vars(state))))

    def _wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def _close(self) -> None:
        with self._writing():
            self._manager.close()

    def discard(self, steps: int) -> None:
        """Deletes this step's checkpoint, unless it is the oldest."""
        self._wait()
        if steps in sorted(self._manager.all_steps())[1:]:
            self._manager.delete(steps)

    def resume(self, fresh: RunState) -> RunState:
        """Returns the latest readable state, sharded as `fresh` is. A new run saves `fresh`."""
        steps = sorted(self._manager.all_steps())
        if not steps:
            self.save(fresh)
            self._wait()
            return fresh
        arrays = {"trained": fresh.trained, "frozen": fresh.frozen, "moments": fresh.moments}
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, arrays)
        for array in jax.tree.leaves(arrays):  # Otherwise memory would have to hold both states.
            array.delete()
        problems = []
        try:
            state = self._read_with_retries(steps[-1], shapes)
        except SpecDecError as error:
            if len(steps) == 1:
                raise
            problems.append(str(error))
            state = self._read_with_retries(steps[-2], shapes)
        problems = list(hosts.all_gather(problems))
        if not problems:
            return state
        if jax.process_count() > 1:  # Some hosts may have read the later step, and all must agree.
            del state
            state = self._read_with_retries(steps[-2], shapes)
        moved_to = self._set_aside(steps[-1])
        warn(
            f"{problems[0]}; it is kept in {moved_to}, and the run is going on from step "
            f"{steps[-2]}",
            stacklevel=2,
        )
        return state

    def _read_with_retries(self, step: int, shapes: dict[str, Any]) -> RunState:
        """Retries any failure, since a storage fault and damage raise the same kinds of error."""
        pauses = list(_RETRY_PAUSES)
        while True:
            try:
                return self._read(step, shapes)
            except Exception as error:
                if isinstance(error, MemoryError) or _is_out_of_device_memory(error):
                    raise
                path = self._manager.directory / str(step)
                problem = f"the checkpoint {path} cannot be read ({first_line(_innermost(error))})"
                if not pauses:
                    raise SpecDecError(problem) from error
            say(f"{problem}; trying again")
            time.sleep(pauses.pop(0))

    def _read(self, step: int, shapes: dict[str, Any]) -> RunState:
        metadata = self._manager.item_metadata(step)
        if metadata is None:
            raise ValueError("its list of arrays is missing or cut short")
        stored = dict(metadata.tree)
        has_average = any(name.startswith("average.") for name in stored)
        trees = shapes | {"average": shapes["trained"] if has_average else None}
        wanted = _named(trees)
        sources = checkpoint_sources(wanted, stored)
        targets = {name: np.zeros(part.shape, part.dtype) for name, part in stored.items()}
        targets |= {source: wanted[name] for name, source in sources.items() if source}
        saved = self._manager.restore(step, args=ocp.args.StandardRestore(targets))
        arrays = []
        for name, source in sources.items():
            if source is None:
                shape = wanted[name]
                arrays.append(jnp.zeros(shape.shape, shape.dtype, device=shape.sharding))
            elif source == name:
                arrays.append(saved[name])
            else:  # Two names may have one source, and an update overwrites the weights in place.
                arrays.append(saved[source].copy())
        return RunState(
            **jax.tree.unflatten(jax.tree.structure(trees), arrays),
            key=saved["key"],
            averaged=int(saved["averaged"]),
            position=int(saved["position"]),
            steps=step,
            seconds=float(saved["seconds"]),
            setup=float(saved.get("setup", RunState.setup)),
            baseline=float(saved.get("baseline", RunState.baseline)),
        )

    def _set_aside(self, step: int) -> Path:
        """Moves a checkpoint to where Orbax neither reads nor deletes it, and returns that path."""
        checkpoints = Path(self._manager.directory)
        folder = checkpoints.parent / _SET_ASIDE_FOLDER
        names = itertools.chain([str(step)], (f"{step}-{n}" for n in itertools.count(2)))
        destination = next(folder / name for name in names if not (folder / name).exists())
        hosts.once(lambda: _move(checkpoints / str(step), destination))
        self._manager.reload()
        return destination


def _move(source: Path, destination: Path) -> None:
    """Moves a folder. A bucket cannot rename one, so there the files are moved one by one."""
    if is_remote(source) and source.is_dir():
        for child in list(source.iterdir()):
            _move(child, destination / child.name)
        if source.exists():
            source.rmtree()
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)


def _is_out_of_device_memory(error: Exception) -> bool:
    """Returns whether a device is full. A storage service's rate limit has the same code."""
    cause = _innermost(error)
    said = str(cause)
    from_jax = isinstance(cause, jax.errors.JaxRuntimeError) or "memory" in said.lower()
    return from_jax and "RESOURCE_EXHAUSTED" in said


def _innermost(error: BaseException) -> BaseException:
    """Returns an error's root cause, which Orbax's own errors wrap and do not repeat."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _named(tree: Any) -> dict[str, Any]:
    """Returns a tree's leaves as arrays, by their dotted paths."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
        named[name] = leaf if is_array else np.asarray(leaf)
    return named
