"""Keeps compiled programs on disk between runs."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from specdec_jax.files.paths import cache_folder


def keep_compiled_code() -> None:
    """Turns on JAX's cache of compiled programs, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        compilation_cache.reset_cache()
