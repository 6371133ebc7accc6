"""The class of settings for each kind of training run. This module imports no JAX."""

from specdec_jax.drafters.kinds import KINDS
from specdec_jax.options.training import TrainConfig
from specdec_jax.training.verifier.config import VerifierConfig

CONFIGS: dict[str, type[TrainConfig]] = {**KINDS, "verifier": VerifierConfig}
