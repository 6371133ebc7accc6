"""Decodes training sources with the verifier, and keeps its hidden states if they are wanted."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from specdec_jax.checkpoints.model import LoadedModel
from specdec_jax.engine.batching import Request, Sources
from specdec_jax.engine.engine import Engine
from specdec_jax.engine.scheduler import Decoded, Finished, Scheduler
from specdec_jax.engine.worker import Worker
from specdec_jax.errors import if_out_of_memory, option
from specdec_jax.functional.policies import Policy
from specdec_jax.job.planner import Planner
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.training.data.shards import Sentence

_SMALLEST_DEFAULT_BATCH = 32  # Distilling needs throughput alone, so a CPU takes more than usual.


def distilling_planner(
    engine: Engine, policy: Policy, keeps_states: bool, batch_size: int | None, count: int | None
) -> Planner:
    """Plans distillation. Beam search knows its best output last, so its loop keeps no states."""
    policy = dataclasses.replace(policy, hidden_states=keeps_states and policy.beam is None)
    default = max(_SMALLEST_DEFAULT_BATCH, engine.device.batch_size)
    return Planner(engine, policy, batch_size, count, default_size=default)


class Teacher:
    """Decodes training sources with the verifier alone."""

    def __init__(
        self,
        model: LoadedModel,
        options: DecodeOptions,
        width: int,
        batch_size: int | None,
        count: int,
    ):
        """Plans for `count` sources. To keep hidden states, pass the model's `width`, or else 0."""
        self._engine, self._keeps_states = Engine(model.verifier, None, model.layout), width > 0
        self._policy, host_part = model.policy(options), model.layout.host_part
        planner = distilling_planner(self._engine, self._policy, width > 0, batch_size, count)
        self._scheduler, self._plan = planner.scheduler(), planner.plan_for(0)
        self.batch_size = self._plan.batch_size * len(host_part.shards)  # This host's batch slots.
        self.host_parts = (
            host_part.count
        )  # The number of parts that the hosts divide the work into.

    @property
    def compile_seconds(self) -> float:
        """The seconds spent on compiling so far."""
        return self._engine.programs.compile_seconds

    def decode(self, sources: Sources) -> Iterator[tuple[int, Sentence]]:
        """Yields the index and the sentence of each of this host's sources, as they finish."""
        advice = f"lower --distill-batch-size, or split the model with {option('mesh', 'model=N')}"
        with if_out_of_memory(advice), Worker[tuple[int, Decoded]]() as device:
            device.start(self._outputs(sources))
            for index, decoded in device.results():
                source, output = np.array(sources[index], np.int32), np.array(decoded.ids, np.int32)
                if (kept := decoded.hidden_states) is None:
                    yield index, Sentence.of_ids(source, output)
                else:  # The states are copied, since a slice would keep its whole batch in memory.
                    memory, states = kept.memory[: len(source)], kept.decoder[: len(output)]
                    yield index, Sentence(source, np.array(memory), output, np.array(states))

    def _outputs(self, sources: Sources) -> Iterator[Finished]:
        requests = [Request(index, source) for index, source in enumerate(sources)]
        decoded = self._scheduler.decode(requests, self._plan)
        if not (self._keeps_states and self._policy.beam):
            yield from decoded
            return
        # One teacher-forced pass over the best beams gives their hidden states.
        for finished in decoded:
            for index, output in finished:
                requests[index] = requests[index]._replace(target=output.ids)
            yield []
        scoring = Policy(self._policy.rules, hidden_states=True)
        yield from Scheduler(self._engine, scoring, fit_memory=True).score(requests, self._plan)
