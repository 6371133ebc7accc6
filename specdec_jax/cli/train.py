"""Train a drafter for a model, from source text alone."""

import argparse
import sys
from pathlib import Path

from specdec_jax.cli.arguments import parse
from specdec_jax.cli.config_file import read_flags
from specdec_jax.training.config import TrainConfig


def main(argv: list[str]) -> None:
    description = f"{__doc__} `--config FILE` reads settings from YAML, and flags override them."
    config = parse(TrainConfig, "train", description, _with_config_file(argv))

    from specdec_jax.training.pipeline import train

    report = train(config)
    print(
        f"trained on {report.lines} lines for {report.spent.steps} steps "
        f"({report.spent.seconds / 60:.1f} min); {report.tokens_per_step:.2f} tokens per step on "
        f"{report.held_out} held-out lines at k={config.block_size}; {report.kernels}\n"
        f"decode with --drafter {config.output}; "
        "its distilled and checkpoints folders are needed only to train on",
        file=sys.stderr,
    )


def _with_config_file(argv: list[str]) -> list[str]:
    parser = argparse.ArgumentParser("specdec train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    known, flags = parser.parse_known_args(argv)
    if known.config is None:
        return argv
    stored = read_flags(known.config, TrainConfig)
    if any(flag.partition("=")[0] in ("--minutes", "--steps") for flag in flags):
        stored = {name: value for name, value in stored.items() if name not in ("minutes", "steps")}
    return [f"--{name.replace('_', '-')}={value}" for name, value in stored.items()] + flags
