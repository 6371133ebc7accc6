"""Run a whole study from one config: verifier, distillation, drafter, table.

Each section of the config holds the flags of one command. The same command again resumes it.
"""

import contextlib
import dataclasses
import sys

from specdec_jax.cli import distill, eval, train
from specdec_jax.cli.arguments import join_hosts, parse
from specdec_jax.cli.recipe_file import read_recipe
from specdec_jax.files.lock import lock_folder
from specdec_jax.files.paths import Path, prepare_for_writing
from specdec_jax.options.decoding import HostOptions
from specdec_jax.training.records import DATA, RUN, require_ours

_COMMANDS = {"distill": distill, "redistill": distill, "eval": eval}  # The other stages train.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions):
    config: Path
    """The recipe's YAML."""
    output: Path
    """The folder for each stage's own folder, results.json and plots/."""
    set: tuple[str, ...] = ()
    """Changes to the config, each as SECTION.KEY=VALUE, or KEY=VALUE for all sections."""
    overwrite: bool = False
    """Replace results.json and the plots, if they were made with other settings."""


def main(argv: list[str]) -> None:
    args = parse(Arguments, "recipe", __doc__, argv)
    hosts = {name: vars(args)[name] for name in vars(HostOptions()) if vars(args)[name] is not None}
    everywhere = hosts | {"overwrite": True} if args.overwrite else hosts
    stages = read_recipe(args.config, args.output, args.set, everywhere)
    prepare_for_writing(args.output)
    with lock_folder(args.output) if join_hosts(args) else contextlib.nullcontext():
        for name, stage in stages.items():  # Every stage is checked before the first one runs.
            if name == "eval":
                stage.config.check_outputs()
                stage.config.test_set()
            else:
                require_ours(stage.config.output, DATA if name in _COMMANDS else RUN)
        for name, stage in stages.items():
            print(f"specdec: {name}", file=sys.stderr)
            _COMMANDS.get(name, train).main([], **stage.values)
