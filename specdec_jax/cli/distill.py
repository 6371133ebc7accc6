"""Decode source text once, as data for any number of training runs."""

import sys
import warnings

from specdec_jax.cli import settings
from specdec_jax.cli.arguments import join_hosts, parse
from specdec_jax.cli.config_file import as_flags
from specdec_jax.training.config import DistillConfig


def main(argv: list[str]) -> None:
    stored, flags = settings.split_config(argv)
    values = {name: stored[name] for name in settings.names(DistillConfig) if name in stored}
    if values != stored:  # a training config serves here too, but its output is the drafter's
        values.pop("output", None)
    description = f"{__doc__} {settings.CONFIG_HELP}"
    config = parse(DistillConfig, "distill", description, as_flags(values) + flags)
    rows, reports = config.rows, join_hosts(config)
    for unused in config.unused():
        warnings.warn(unused, stacklevel=1)

    from specdec_jax.decoding.pretrained import Pretrained
    from specdec_jax.training.distill import distill

    model = Pretrained.load(config.model, config.loading, bulk=True)
    manifest = distill(config, model, filter(None, rows), config.output)
    if reports:
        print(
            f"{manifest.lines} lines are distilled; train with --distilled {config.output}",
            file=sys.stderr,
        )
