"""Shows a run's progress on the first host, as a bar, lines of text and TensorBoard scalars."""

import contextlib
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Protocol

from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from specdec_jax.engine import hosts
from specdec_jax.files.paths import Path, absolute, is_remote, write_whole
from specdec_jax.job.progress import progress_bar, say

_BAR = "{l_bar}{bar}| [{elapsed}{postfix}]"  # tqdm's own estimate would count the compiling.


class Measurement(Protocol):
    """A measurement on the held-out lines. As text, it is one line."""

    def scalars(self) -> dict[str, float]: ...


class Monitor:
    def __init__(self, board: SummaryWriter, bar: tqdm, folder: Path):
        self._board, self._bar, self._folder = board, bar, folder

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Path, steps: int, spent: float) -> Iterator["Monitor"]:
        folder, shown = absolute(run) / "tensorboard", hosts.is_first()
        with contextlib.ExitStack() as stack:
            # A bucket's object cannot grow, so its events gather in a local file.
            local = stack.enter_context(TemporaryDirectory()) if is_remote(folder) else str(folder)
            board = SummaryWriter(local, purge_step=steps + 1, write_to_disk=shown)
            bar = progress_bar("training", 1, initial=spent, bar_format=_BAR)
            monitor = cls(board, bar, folder)
            stack.callback(monitor._upload)
            with board, bar:
                yield monitor

    def flush(self) -> None:
        self._board.flush()
        self._upload()

    def _upload(self) -> None:
        if is_remote(self._folder):
            for path in Path(self._board.logdir).iterdir():
                write_whole(self._folder / path.name, path.read_bytes())

    def updated(
        self, steps: int, spent: float, loss: float, rate: float, seconds_left: float
    ) -> None:
        self._board.add_scalar("train/loss", loss, steps)
        self._board.add_scalar("train/learning_rate", rate, steps)
        if steps > 1:  # The first update is not timed, so it gives no estimate.
            left = tqdm.format_interval(seconds_left)
            self._bar.set_postfix_str(f"{left} left, step {steps}, loss {loss:.2f}", refresh=False)
            self._bar.update(spent - self._bar.n)

    def measured(self, steps: int, name: str, figures: Measurement) -> None:
        for tag, value in figures.scalars().items():
            self._board.add_scalar(f"{name}/{tag}", value, steps)
        self.flush()
        say(f"step {steps}, {name.replace('_', ' ')}: {figures}")
