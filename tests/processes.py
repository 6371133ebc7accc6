"""The command line in real processes, alone or as the hosts of one job on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time

PATIENCE = 600  # seconds; only a hang takes this long


@contextlib.contextmanager
def started(*argv, devices=1, runner=("-m", "specdec_jax"), variables=None, **options):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= variables or {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [sys.executable, *map(str, [*runner, *argv])]
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def two_hosts(*argv, devices=2, variables=None, **options):
    """Each has that many devices. `variables` is a pair, with each one's environment variables."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [*argv, "--distributed", "--coordinator", address, "--num-processes", 2, "--process-id"]
    if variables is None:  # Sharing the tests' compiled code saves minutes.
        shared_cache = {
            "JAX_COMPILATION_CACHE_DIR": f"{os.environ['SPECDEC_CACHE']}/compiled",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        variables = shared_cache, shared_cache
    with (
        started(*flags, 0, devices=devices, variables=variables[0], **options) as first,
        started(*flags, 1, devices=devices, variables=variables[1], **options) as second,
    ):
        yield first, second


def ended(*processes):
    """Each one's status, stdout and stderr."""
    outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    return [(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]


def on_two_hosts(*argv, **options):
    with two_hosts(*argv, **options) as hosts:
        first, second = ended(*hosts)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    return first, second


def wait_for(condition, *processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert all(process.poll() is None for process in processes), ended(*processes)
        assert time.monotonic() < deadline
        time.sleep(0.002)
