"""Picks the command, and turns a user's mistake into one message and status 2."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from specdec_jax.cli import bench, decode, distill, train
from specdec_jax.errors import SpecDecError

_COMMANDS = {"decode": decode, "train": train, "distill": distill, "bench": bench}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="specdec", description="Fast, exact speculative decoding for encoder-decoder models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    command = _COMMANDS[parser.parse_args(argv[:1]).command]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.main(argv[1:])
    except BrokenPipeError:
        # The reader left. Point stdout at nothing, or Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except SpecDecError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        _fail("interrupted", status=130)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    tqdm.write(f"specdec: warning: {message}", file=sys.stderr)


def _fail(message: str, status: int = 2) -> NoReturn:
    print(f"specdec: error: {message}", file=sys.stderr)
    sys.exit(status)
