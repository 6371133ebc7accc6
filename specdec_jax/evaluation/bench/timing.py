"""Runs systems side by side, so that a drift in the machine's speed affects all alike."""

import dataclasses
import os
import platform
import time
from collections.abc import Hashable
from typing import TypeVar

import jax
import numpy as np
from tqdm.auto import tqdm

from specdec_jax.evaluation.bench.system import Run, System, peak_resident_bytes
from specdec_jax.kernels.protocol import Kernels
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.result import trace_of
from specdec_jax.runtime.generator import Generator

Name = TypeVar("Name", bound=Hashable)
_TURNS = 10  # in each pass
# A turn holds at least this many batches, or most of its steps would have idle rows.
_FEWEST_BATCHES = 4


@dataclasses.dataclass
class Ours:
    generator: Generator
    options: DecodeOptions
    _compiling: float = 0.0
    threads = None

    def run(self, texts: list[str]) -> Run:
        engine = self.generator.engine(self.options, texts)
        compiling, looping = engine.compiling, engine.seconds["run"]
        began = time.perf_counter()
        results = list(self.generator.job(self.options, texts).results(texts))
        seconds = time.perf_counter() - began - (engine.compiling - compiling)
        self._compiling = engine.compiling
        traces = filter(None, map(trace_of, results))
        accepted = [len(step.accepted) for trace in traces for step in trace.steps()]
        return Run(
            ids=[result.ids for result in results],
            steps=sum(result.steps for result in results),
            seconds=seconds,
            decoder_seconds=engine.seconds["run"] - looping or None,
            accepted=accepted,
        )

    def peak_bytes(self) -> int:
        """The accelerator's peak, or else the process's. Our systems cannot be told apart in it."""
        device = jax.local_devices()[0].memory_stats()
        return device["peak_bytes_in_use"] if device else peak_resident_bytes()

    def compile_seconds(self) -> float:
        return self._compiling


def longest_first(generator: Generator, texts: list[str], options: DecodeOptions) -> list[int]:
    """An order that gives every system the same batches of similar lengths."""
    generator.job(options, first_text=texts[0])  # gives each warning once
    lengths = [len(source.ids) for source in generator.model.encode(texts, options)]
    return np.argsort(np.negative(lengths), kind="stable").tolist()


def take_turns(
    systems: dict[Name, System], texts: list[str], batch_size: int, repeats: int, pause: float = 0
) -> dict[Name, list[list[Run]]]:
    """Each system's runs, by pass. The order of the systems rotates."""
    for system in tqdm(systems.values(), "warming up", leave=False, disable=None):
        system.run(texts[:batch_size])
    turns = _turns(texts, batch_size)
    runs: dict[Name, list[list[Run]]] = {name: [[] for _ in range(repeats)] for name in systems}
    names = list(systems)
    for index in tqdm(range(repeats * len(turns)), "timing", leave=False, disable=None):
        repeat, turn = divmod(index, len(turns))
        names.append(names.pop(0))
        for name in names:
            time.sleep(pause)
            runs[name][repeat].append(systems[name].run(turns[turn]))
    return runs


def _turns(texts: list[str], batch_size: int) -> list[list[str]]:
    fewest = _FEWEST_BATCHES if batch_size > 1 else 1
    size = batch_size * max(fewest, len(texts) // (batch_size * _TURNS))
    return [texts[first : first + size] for first in range(0, len(texts), size)]


def middle_turn(texts: list[str], batch_size: int) -> list[str]:
    turns = _turns(texts, batch_size)
    return turns[(len(turns) - 1) // 2]


def machine(kernels: Kernels) -> dict[str, str | int | None]:
    return {
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "device": jax.local_devices()[0].device_kind,
        "kernels": kernels.name,
        "jax": jax.__version__,
    }
