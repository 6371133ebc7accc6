"""A run is stopped or killed at the worst moments."""

import signal

import jax
import numpy as np
import pytest
import tiny
from processes import ended, started, wait_for
from runs import last_checkpoint, saved_steps

from specdec_jax.training.checkpoints import Checkpoints


@pytest.mark.slow
def test_kills_while_distilling_and_saving_end_in_the_unbroken_runs_bits(cli, command, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "broken"
    source.write_text("\n".join(tiny.sentences(12_000)))  # two shards
    command = [*command, "--input", source, "--steps", 20, "--checkpoint-seconds", 0]
    command += ["--evaluations", 1, "--average", 50]

    def saving(after):
        return lambda: (
            max(saved_steps(folder), default=0) >= after and any(folder.glob("checkpoints/*tmp*"))
        )

    moments = [lambda: (folder / "distilled/00000.safetensors").exists(), saving(0), saving(12)]
    for moment in moments:
        with started(*command, "--output", folder) as process:
            wait_for(moment, process)
            process.send_signal(signal.SIGKILL)
            assert ended(process)[0][0] == -signal.SIGKILL
    assert not (folder / "drafter.json").exists()
    for output in (folder, tmp_path / "unbroken"):
        assert cli(*command, "--output", output)[0] == 0
    jax.tree.map(np.testing.assert_array_equal, *map(last_checkpoint, (folder, output)))
    weights = [(run / "weights.safetensors").read_bytes() for run in (folder, output)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("method", "number"), [("save", signal.SIGINT), ("_close", signal.SIGTERM)]
)
def test_a_signal_during_the_last_save_keeps_it_and_is_not_lost(
    cli, command, copy, monkeypatch, method, number
):
    real = getattr(Checkpoints, method)

    def signalled(*args):
        signal.raise_signal(number)
        real(*args)

    monkeypatch.setattr(Checkpoints, method, signalled)
    assert cli(*command, "--output", copy, "--steps", 301)[0] == 128 + number
    assert max(saved_steps(copy)) == 301
