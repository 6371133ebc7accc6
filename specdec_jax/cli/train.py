"""Train a drafter for a model from source text alone, or a verifier from parallel text."""

import sys
import time
from typing import Any

from specdec_jax.cli.arguments import join_hosts, parse
from specdec_jax.options.training import TrainConfig
from specdec_jax.training import settings


def read_config(argv: list[str], **given: Any) -> TrainConfig:
    stored, flags = settings.split_config(argv)
    kind, values = settings.inherited(stored | given, flags)
    about = f"{__doc__} {settings.CONFIG_HELP} These are the flags of --kind {kind}."
    return parse(settings.CONFIGS[kind], "train", about, flags, **values)


def main(argv: list[str], **given: Any) -> None:
    started, config = time.monotonic(), read_config(argv, **given)
    reports = join_hosts(config)

    from specdec_jax.training.start import run

    summary = run(config, started)
    if reports:
        print(summary, file=sys.stderr)
