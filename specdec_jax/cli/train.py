"""Train a drafter for a model from source text alone, or a verifier from parallel text."""

import sys
import warnings

from specdec_jax.cli import settings
from specdec_jax.cli.arguments import join_hosts, parse
from specdec_jax.cli.config_file import as_flags
from specdec_jax.training.config import DrafterConfig, TrainConfig
from specdec_jax.training.kinds import CONFIGS, VerifierConfig
from specdec_jax.training.records import RUN


def read_config(argv: list[str]) -> TrainConfig:
    stored, flags = settings.split_config(argv)
    kind, values = settings.inherited(stored, flags)
    description = f"{__doc__} {settings.CONFIG_HELP} These are the flags of --kind {kind}."
    return parse(CONFIGS[kind], "train", description, as_flags(values) + flags)


def main(argv: list[str]) -> None:
    config = read_config(argv)
    reports = join_hosts(config)
    for unused in config.unused():
        warnings.warn(unused, stacklevel=1)

    from specdec_jax.training.claim import claimed
    from specdec_jax.training.drafter_run import train_drafter
    from specdec_jax.training.verifier_run import train_verifier

    with claimed(config.output, RUN):
        if isinstance(config, VerifierConfig):
            summary = train_verifier(config)
        else:
            assert isinstance(config, DrafterConfig)
            summary = train_drafter(config)
    if reports:
        print(summary, file=sys.stderr)
