"""Tunes on one text, then times the default drafts against fixed ones on another.

It takes the flags of `specdec decode`. Run it with an empty SPECDEC_CACHE.
"""

import dataclasses
import itertools
import sys

from specdec_jax.cli.arguments import Decoding, parse
from specdec_jax.evaluation.bench.timing import Ours, take_turns
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(Decoding):
    tune_on: Path
    """Text of the same kind as --input."""
    limit: int = 128
    """Use only the first this many sources of each text."""
    chains: tuple[int, ...] = (0, 1, 3, 7)
    """The lengths of the fixed chains. 0 is greedy decoding."""
    trees: tuple[int, ...] = ()
    """The sizes of the fixed trees."""
    repeats: int = 2
    """Timed passes over the sources."""


def main(argv: list[str]) -> None:
    args = parse(Arguments, "compare_drafts", __doc__, argv)
    model = args.load()
    tuning_examples = list(itertools.islice(Rows(args.tune_on, args.field), args.limit))
    print(model.job(args, tuning_examples).tune())

    choices = {"default": args}
    choices |= {f"chain of {k}": dataclasses.replace(args, block_size=k) for k in args.chains}
    choices |= {f"tree of {n}": dataclasses.replace(args, tree_size=n) for n in args.trees}
    systems = {name: Ours(model.job, options) for name, options in choices.items()}
    examples = list(itertools.islice(args.rows, args.limit))
    runs = take_turns(dict(systems), examples, args.batch_size or 1, args.repeats)

    # Each turn counts with its fastest pass, since other work on the machine can only add time.
    seconds = {
        name: sum(min(run.seconds for run in turn) for turn in zip(*passes, strict=True))
        for name, passes in runs.items()
    }
    best = min((name for name in seconds if name != "default"), key=seconds.__getitem__)
    for name in seconds:
        print(f"{name:14}{seconds[name]:8.2f} s{seconds[name] / seconds[best]:8.2f} of the best")
    ((drafts, _),) = systems["default"].steps.most_common(1)
    print(f"The best fixed choice is a {best}. The default mostly drafted {drafts}.")


if __name__ == "__main__":
    main(sys.argv[1:])
