"""Train a drafter for a model, from source text alone."""

import sys

from specdec_jax.cli import settings
from specdec_jax.cli.arguments import parse
from specdec_jax.training.config import CONFIGS


def main(argv: list[str]) -> None:
    stored, flags = settings.split_config(argv)
    kind, values = settings.inherited(stored, flags)
    description = f"{__doc__} {settings.CONFIG_HELP} These are the flags of --kind {kind}."
    config = parse(CONFIGS[kind], "train", description, settings.as_flags(values) + flags)

    from specdec_jax.training.pipeline import train

    report = train(config)
    print(
        f"trained on {report.lines} lines for {report.steps} steps "
        f"({report.seconds / 60:.1f} min); the best drafter gives {report.tokens_per_step:.2f} "
        f"tokens per step on {report.held_out} held-out lines at k={config.block_size}\n"
        f"decode with --drafter {config.output}; "
        "the folders inside it are needed only to train on",
        file=sys.stderr,
    )
