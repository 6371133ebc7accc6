"""The script's own logic, with a stand-in for Python. `.ci/run` runs its real commands."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts/accelerator.sh"


@pytest.fixture
def run(tmp_path):
    """Runs the script, in which each command that holds `failing` fails. It gives the commands."""

    def run(*parts, size="real", failing="nothing of the kind"):
        python, log = tmp_path / "python", tmp_path / "commands"
        log.write_text("")
        python.write_text(
            f'#!/bin/sh\necho "$*" >>"{log}"\ncase "$*" in *"{failing}"*) exit 3; esac'
        )
        python.chmod(0o755)
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SIZE": size}
        command = [SCRIPT, tmp_path / "out", *parts]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        return done.returncode, log.read_text().splitlines(), done.stderr

    return run


def test_a_failure_stops_nothing_and_shows_in_the_status(run):
    status, commands, _ = run()
    assert (status, " bench " in commands[0]) == (0, True)
    status, despite_it, err = run(failing="/bfloat16.json")  # This is the first of its part.
    assert (status, len(despite_it)) == (1, len(commands))
    assert err.endswith("these parts failed: costs\n")


def test_the_tiny_size_gives_the_same_flags_and_settings(run):
    def forms(size):
        commands = [line.split() for line in run(size=size)[1] if "tiny_shape.py" not in line]
        return {
            tuple(word.partition("=")[0] for word in words if word[0] == "-" or "=" in word)
            for words in commands
        }

    assert forms("tiny") == forms("real")


def test_an_unknown_part_is_refused_before_any_runs(run):
    status, commands, err = run("costs", "cost")
    assert (status, commands, "there is no part cost;" in err) == (2, [], True)
