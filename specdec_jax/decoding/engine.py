"""Compiles the loop for each shape, and runs batches of token ids through it."""

import dataclasses
import os
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from specdec_jax.decoding import loop
from specdec_jax.decoding.batching import batches, bucket
from specdec_jax.decoding.loop import LoopState, Policy
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.models.protocol import Source, Verifier


def cache_folder() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec_jax"))


def keep_compiled_code() -> None:
    """Turns on JAX's cache of compiled programs, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()


@dataclasses.dataclass(frozen=True)
class Decoded:
    ids: list[int]
    steps: int


@dataclasses.dataclass
class Clock:
    """Seconds spent so far. Compiling includes tracing, and loading from the cache."""

    compile: float = 0.0
    prefill: float = 0.0
    loop: float = 0.0


class Engine:
    def __init__(self, verifier: Verifier, drafter: Drafter | None):
        self.drafter = drafter
        self.clock = Clock()
        # Flattened once, since walking hundreds of modules on each call costs a decoder step.
        self._weights, self._structure = jax.tree.flatten((verifier, drafter))
        self._programs: dict[Hashable, jax.stages.Compiled] = {}

    def decode(self, sources: Sequence[Sequence[int]], policy: Policy, rows: int) -> list[Decoded]:
        """Decodes in batches of `rows`, and answers in the order of `sources`."""
        results: dict[int, Decoded] = {}
        for indices, source in batches(sources, rows):
            results.update(zip(indices, outputs(self.finish(source, policy)), strict=False))
        return [results[index] for index in range(len(sources))]

    def finish(self, source: Source, policy: Policy) -> LoopState:
        """Decodes one batch to its end."""
        cap, start_token = policy.rules.max_new_tokens, policy.rules.start_token
        slots = bucket(cap) + 1

        def prefill(weights: list[Any], source: Source) -> LoopState:
            verifier, drafter = jax.tree.unflatten(self._structure, weights)
            return loop.prefill(verifier, drafter, source, start_token, slots)

        def run(weights: list[Any], state: LoopState, policy: Policy, budget: int) -> LoopState:
            verifier, drafter = jax.tree.unflatten(self._structure, weights)
            return loop.run(verifier, drafter, state, policy, budget)

        shape = (source.ids.shape, slots, start_token)
        state, seconds = self._call(shape, prefill, (), source)
        self.clock.prefill += seconds
        state, seconds = self._call(
            (shape, jax.tree.structure(policy)), run, (1,), state, policy, cap
        )
        self.clock.loop += seconds
        return state

    def _call(
        self, key: Hashable, function: Callable[..., LoopState], donate: tuple[int, ...], *args: Any
    ) -> tuple[LoopState, float]:
        if key not in self._programs:
            began = time.perf_counter()
            lowered = jax.jit(function, donate_argnums=donate).lower(self._weights, *args)
            self._programs[key] = lowered.compile()
            self.clock.compile += time.perf_counter() - began
        began = time.perf_counter()
        state = jax.block_until_ready(self._programs[key](self._weights, *args))
        return state, time.perf_counter() - began


def outputs(state: LoopState) -> list[Decoded]:
    rows = map(np.asarray, (state.progress.tokens, state.progress.cursor, state.steps))
    return [
        Decoded(tokens[1 : cursor + 1].tolist(), int(steps))
        for tokens, cursor, steps in zip(*rows, strict=True)
    ]
