"""Which GPUs each process asks JAX for. JAX's own joining is replaced, so no socket is opened."""

import os

import jax
import pytest

from specdec_jax import SpecDecError
from specdec_jax.engine import hosts


@pytest.fixture
def opened(monkeypatch):
    """Joins a job with these environment variables, and returns the GPUs that were asked for."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_LOCAL_DEVICE_IDS")):
            monkeypatch.delenv(name)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def join(visible="0,1,2,3", **variables):
        for name, value in {"CUDA_VISIBLE_DEVICES": visible, **variables}.items():
            monkeypatch.setenv(name, value)
        hosts.join(None, None, None)
        return calls[-1]["local_device_ids"]

    return join


def slurm(tasks_per_node, local_id, node=0):
    return {
        "SLURM_NTASKS": "8",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local_id),
    }


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (slurm("1(x8)", 0, node=5), [0, 1, 2, 3]),
        (slurm("4(x2)", 3), [3]),
        (slurm("1(x2),2,4", 1, node=2), [2, 3]),
        (slurm("4(x2)", 3) | {"visible": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        (slurm("2(x4)", 1) | {"visible": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        (slurm("1(x8)", 0) | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
        (slurm("1(x8)", 0) | {"visible": ""}, None),
        (
            {
                "OMPI_COMM_WORLD_SIZE": "4",
                "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
                "OMPI_COMM_WORLD_LOCAL_RANK": "1",
            },
            [2, 3],
        ),
    ],
)
def test_every_gpu_is_used_once(opened, variables, expected):
    assert opened(**variables) == expected


@pytest.mark.parametrize("tasks", [3, 8])
def test_gpus_that_would_be_idle_or_shared_are_refused(opened, tasks):
    with pytest.raises(SpecDecError, match=f"{tasks} processes on .* cannot divide its 4 GPUs"):
        opened(**slurm(str(tasks), 1))
