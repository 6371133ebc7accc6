"""Starts or resumes a run of any kind, for the command and for Python."""

import warnings

from specdec_jax.options.training import DrafterConfig, TrainConfig
from specdec_jax.training.claim import claimed
from specdec_jax.training.drafter.run import train_drafter
from specdec_jax.training.records import RUN
from specdec_jax.training.verifier.config import VerifierConfig
from specdec_jax.training.verifier.run import train_verifier


def run(config: TrainConfig, started: float) -> str:
    """Gives its summary. `started` is when it was asked for, by `time.monotonic`."""
    for unused in config.unused():
        warnings.warn(unused, stacklevel=2)
    with claimed(config.output, RUN):
        if isinstance(config, VerifierConfig):
            return train_verifier(config, started)
        assert isinstance(config, DrafterConfig)
        return train_drafter(config, started)
