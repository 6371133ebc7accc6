"""Train a drafter for a model from source text alone, or a verifier from parallel text."""

import sys
import warnings
from typing import Any

from specdec_jax.cli import settings
from specdec_jax.cli.arguments import join_hosts, parse
from specdec_jax.training.records import RUN
from specdec_jax.training.verifier.config import VerifierConfig
from specdec_jax.training_options import DrafterConfig, TrainConfig


def read_config(argv: list[str], **given: Any) -> TrainConfig:
    stored, flags = settings.split_config(argv)
    kind, values = settings.inherited(stored | given, flags)
    about = f"{__doc__} {settings.CONFIG_HELP} These are the flags of --kind {kind}."
    return parse(settings.CONFIGS[kind], "train", about, flags, **values)


def main(argv: list[str], **given: Any) -> None:
    config = read_config(argv, **given)
    reports = join_hosts(config)
    for unused in config.unused():
        warnings.warn(unused, stacklevel=1)

    from specdec_jax.training.claim import claimed
    from specdec_jax.training.drafter.run import train_drafter
    from specdec_jax.training.verifier.run import train_verifier

    with claimed(config.output, RUN):
        if isinstance(config, VerifierConfig):
            summary = train_verifier(config)
        else:
            assert isinstance(config, DrafterConfig)
            summary = train_drafter(config)
    if reports:
        print(summary, file=sys.stderr)
