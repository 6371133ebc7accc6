"""Times the systems side by side."""

import contextlib
import dataclasses
import os
import platform
import time
import warnings

import jax
from tqdm.auto import tqdm

from specdec_jax.evaluation.peers import Task, start_peers
from specdec_jax.evaluation.report import Report, figures, ratio
from specdec_jax.evaluation.system import Run, System, peak_resident_bytes
from specdec_jax.generator import Generator
from specdec_jax.options import DecodeOptions

# The systems take turns this often in a pass, so that a slow spell of the machine hits them all.
_TURNS = 10
# Between turns: the peers' OpenMP threads spin for up to 0.2 s, and would slow the next system.
_SETTLE_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class _Ours:
    generator: Generator
    options: DecodeOptions

    def run(self, texts: list[str]) -> Run:
        clock = self.generator.engine(self.options).clock
        before, began = dataclasses.replace(clock), time.perf_counter()
        results = list(self.generator.results(texts, self.options))
        seconds = time.perf_counter() - began - (clock.compile - before.compile)
        steps = sum(result.steps for result in results)
        return Run([result.ids for result in results], steps, seconds, clock.loop - before.loop)

    def peak_bytes(self) -> int:
        """The accelerator's, or else the process's. Both of our systems share either."""
        device = jax.local_devices()[0].memory_stats()
        return device["peak_bytes_in_use"] if device else peak_resident_bytes()

    def compile_seconds(self) -> float:
        return self.generator.engine(self.options).clock.compile


def benchmark(
    generator: Generator, texts: list[str], options: DecodeOptions, repeats: int, peers: bool
) -> Report:
    loaded, size = generator.model, options.batch_size
    k = generator.policy(options, len(texts)).k
    ours: dict[str, System] = {
        "speculative": _Ours(generator, dataclasses.replace(options, block_size=k)),
        "greedy": _Ours(Generator(loaded, None), options),
    }
    generator.results(texts, options)  # decodes nothing, but gives each warning once
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Sorted, so that every system gets the same batches of similar lengths.
        lengths = [len(source.ids) for source in loaded.encode(texts, options)]
        texts = [text for _, text in sorted(zip(lengths, texts, strict=True), reverse=True)]
        others = stack.enter_context(start_peers(Task.of(loaded, options))) if peers else {}
        systems = ours | others
        runs = _take_turns(systems, texts, size, repeats, _SETTLE_SECONDS if peers else 0)
        results = {name: figures(systems[name], runs[name], runs["greedy"][0]) for name in systems}

    pairs = [("speculative", "greedy"), *((name, peer) for name in ours for peer in others)]
    return Report(
        machine={
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
            "device": jax.local_devices()[0].device_kind,
            "kernels": loaded.verifier.kernels.name,
            "jax": jax.__version__,
        },
        sources=len(texts),
        block_size=k,
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(loaded.verifier)),
        systems=results,
        ratios=[ratio(results, *pair) for pair in pairs],
    )


def _take_turns(
    systems: dict[str, System], texts: list[str], batch_size: int, repeats: int, pause: float
) -> dict[str, list[list[Run]]]:
    """Each system's runs, by pass. The order of the systems rotates."""
    for system in tqdm(systems.values(), "warming up", leave=False, disable=None):
        system.run(texts[:batch_size])
    share = batch_size * max(1, len(texts) // (batch_size * _TURNS))
    turns = [texts[first : first + share] for first in range(0, len(texts), share)]
    runs: dict[str, list[list[Run]]] = {name: [[] for _ in range(repeats)] for name in systems}
    names = list(systems)
    for index in tqdm(range(repeats * len(turns)), "timing", leave=False, disable=None):
        repeat, turn = divmod(index, len(turns))
        names.append(names.pop(0))
        for name in names:
            time.sleep(pause)
            runs[name][repeat].append(systems[name].run(turns[turn]))
    return runs
