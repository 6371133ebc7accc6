"""Starts or resumes a run of any kind, for the command and for Python."""

from collections.abc import Collection

from specdec_jax.checkpoints.model import LoadedModel
from specdec_jax.errors import warn
from specdec_jax.job.progress import say
from specdec_jax.options.training import DrafterConfig, TrainConfig
from specdec_jax.training.claim import claimed
from specdec_jax.training.drafter.run import train_drafter
from specdec_jax.training.records import RUN
from specdec_jax.training.verifier.config import VerifierConfig
from specdec_jax.training.verifier.run import train_verifier


def run(
    config: TrainConfig, given: Collection[str], started: float, model: LoadedModel | None
) -> str:
    """Returns the run's summary.

    `given` names the settings that the user chose, even if at their default values. `started` is
    when the run was asked for, by `time.monotonic`. `model` is the verifier of a drafter's run, if
    the caller has loaded it.
    """
    for unused in config.unused(given):
        warn(unused, stacklevel=2)
    try:
        with claimed(config.output, RUN):
            if isinstance(config, VerifierConfig):
                return train_verifier(config, started)
            assert isinstance(config, DrafterConfig)
            return train_drafter(config, given, started, model)
    except KeyboardInterrupt:
        say(f"to resume from what is saved in {config.output}, train again with the same settings")
        raise
