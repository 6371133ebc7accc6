import os
import subprocess
import sys

import jax
import pyarrow
import pytest

from specdec_jax.engine import compilation_cache

COMPILE = """
import jax
from specdec_jax.engine.compilation_cache import keep_compiled_code
keep_compiled_code()
jax.jit(lambda x: x + 1)(1)
"""


def test_an_entry_that_is_cut_short_is_written_again(tmp_path):
    def run():
        variables = os.environ | {"SPECDEC_CACHE": str(tmp_path)}
        subprocess.run([sys.executable, "-W", "error", "-c", COMPILE], env=variables, check=True)

    run()
    (entry,) = tmp_path.glob("compiled/*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    run()
    compilation_cache.remove_truncated_entries(entry.parent)
    assert entry.stat().st_size > 100


def test_zstandard_entries_are_checked_too(tmp_path):
    data = pyarrow.compress(os.urandom(1000), "zstd", asbytes=True)
    for name, size in {"whole": len(data), "cut": len(data) - 1, "empty": 0}.items():
        (tmp_path / f"{name}-cache").write_bytes(data[:size])
    compilation_cache.remove_truncated_entries(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]


@pytest.mark.parametrize(
    ("processes", "backend", "is_used"), [(1, "gpu", True), (2, "tpu", True), (2, "gpu", False)]
)
def test_a_bucket_is_never_given_to_xla_or_to_many_gpu_hosts(
    monkeypatch, processes, backend, is_used
):
    """JAX's settings are replaced by a dictionary, so nothing opens the stand-in bucket's path."""
    settings = {"jax_compilation_cache_dir": None}
    monkeypatch.setenv("SPECDEC_CACHE", "gs://b/cache")
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    compilation_cache.keep_compiled_code()
    expected = ("gs://b/cache/compiled", "none") if is_used else (None, None)
    xla_caches = settings.get("jax_persistent_cache_enable_xla_caches")
    assert (settings["jax_compilation_cache_dir"], xla_caches) == expected
