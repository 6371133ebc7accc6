"""Ctrl-C and SIGTERM give their own status, at awkward moments too."""

import contextlib
import signal
import time

import pytest
import tiny
from processes import ended, started, wait_for

from specdec_jax.files.lock import LOCK

BOTH = [signal.SIGINT, signal.SIGTERM]
# This command never ends, as if a device hung while its files were being closed.
HANGING = """
import sys, time
from specdec_jax.cli import decode, main

def wait(message):
    print(message, file=sys.stderr)
    while True:
        time.sleep(0.01)

def hang(argv):
    try:
        wait("working")
    finally:
        wait("closing")

decode.main = hang
main.main()
"""


@pytest.fixture
def run_as_command(cli, monkeypatch):
    def run(job):
        monkeypatch.setattr("specdec_jax.cli.decode.main", lambda argv: job())
        handlers = list(map(signal.getsignal, BOTH))
        status, _, err = cli("decode")
        assert list(map(signal.getsignal, BOTH)) == handlers
        assert "Traceback" not in err
        return status

    return run


@pytest.mark.parametrize("first", BOTH, ids=str)
@pytest.mark.parametrize("second", BOTH, ids=str)
def test_a_second_signal_lets_files_close(run_as_command, first, second):
    closed = []

    def job():
        try:
            signal.raise_signal(first)
        finally:
            signal.raise_signal(second)
            closed.append(True)

    assert (run_as_command(job), closed) == (128 + first, [True])


@pytest.mark.parametrize("number", BOTH, ids=str)
def test_a_library_that_swallows_the_exception_does_not_lose_the_signal(run_as_command, number):
    finished = []

    def job():
        with contextlib.suppress(BaseException):
            signal.raise_signal(number)
        time.sleep(30)
        finished.append(True)

    assert (run_as_command(job), finished) == (128 + number, [])


def test_a_library_that_replaces_the_exception_does_not_change_the_status(run_as_command):
    def job():
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException as error:
            raise ImportError("initialization failed") from error

    assert run_as_command(job) == 130


def test_a_third_signal_ends_a_command_that_hangs():
    with started("decode", runner=("-c", HANGING)) as process:
        assert process.stderr.readline() == "working\n"
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline() == "closing\n"
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("train", [signal.SIGINT]),
        ("distill", [signal.SIGINT, signal.SIGINT]),
        ("distill", [signal.SIGTERM]),
    ],
    ids=str,
)
def test_signals_while_xla_compiles(cli, command, tmp_path, name, numbers):
    folder, log = tmp_path / "run", tmp_path / "log"
    # The pause lets XLA get as far as generating code, which is where an exit does harm.
    program, pause = {"train": ("_gradients", 1.0), "distill": ("run", 0.3)}[name]
    argv = [*command, "--steps", 2]
    if name == "distill":
        argv = [name, *command[1 : -len(tiny.ATTACHED)], "--max-new-tokens", 16]
    # With an empty cache and XLA's usual optimisation, compiling takes a while.
    variables = {"SPECDEC_CACHE": str(tmp_path / "cache"), "XLA_FLAGS": "", "JAX_LOG_COMPILES": "1"}
    with (
        log.open("w") as err,
        started(*argv, "--output", folder, variables=variables, stderr=err) as process,
    ):
        wait_for(lambda: f"MLIR module conversion jit({program})" in log.read_text(), process)
        for number in numbers:
            time.sleep(pause)
            process.send_signal(number)
        ((status, _, _),) = ended(process)
    assert status == 128 + numbers[0]
    assert "Traceback" not in log.read_text()
    assert not list(folder.rglob(LOCK))
    assert cli(*argv, "--output", folder)[0] == 0
