"""Times a trained drafter against `copy`, since more tokens per step need not be faster."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from specdec_jax.checkpoints.model import LoadedModel
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.engine import hosts
from specdec_jax.engine.batching import Request, SourceValues, bucket
from specdec_jax.engine.engine import Engine
from specdec_jax.engine.timer import Timer
from specdec_jax.job.planner import Planner
from specdec_jax.options.decoding import DecodeOptions

_FEWEST_SOURCES = 3


class Speed(NamedTuple):
    over_copy: float
    sources: int


class _Decoder:
    """Decodes one source at a time, with the drafts that a short job would use."""

    def __init__(self, model: LoadedModel, drafter: Drafter, options: DecodeOptions):
        self._engine = Engine(model.verifier, drafter, model.layout)
        planner = Planner(self._engine, model.policy(options), batch_size=1)
        self._scheduler, self._plan = planner.scheduler(), planner.plan_for(0)

    def seconds_for(self, source: SourceValues) -> float:
        """Returns the time from the encoder to the last token, without any compiling."""
        with Timer() as timer:
            collections.deque(self._scheduler.decode([Request(0, source)], self._plan), maxlen=0)
        return timer.seconds


def speed_over_copy(
    model: LoadedModel,
    drafter: Drafter,
    options: DecodeOptions,
    sources: Sequence[SourceValues],
    seconds: float,
) -> Speed:
    """Lets the two drafters take turns on the sources, in exact mode, for about that long."""
    options = dataclasses.replace(options, num_beams=1)
    trained, copying = (_Decoder(model, each, options) for each in (drafter, CopyDrafter()))
    # Sources of other lengths would need programs of their own.
    usual = statistics.median_low(bucket(len(source)) for source in sources)
    sources = [source for source in sources if bucket(len(source)) == usual]
    for decoder in (trained, copying):  # A program's first run is slower than its later ones.
        decoder.seconds_for(sources[0])
    trained_seconds, copy_seconds, count = 0.0, 0.0, 0
    for source in sources:
        trained_seconds += trained.seconds_for(source)
        copy_seconds += copying.seconds_for(source)
        count += 1
        if count >= _FEWEST_SOURCES and hosts.maximum(trained_seconds + copy_seconds) > seconds:
            break
    return Speed(float(hosts.maximum(copy_seconds / trained_seconds)), count)
