"""Picks the command, and turns a user's mistake into one message and status 2."""

import argparse
import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from specdec_jax import __version__
from specdec_jax.cli.process import collect_garbage_seldom, return_freed_memory
from specdec_jax.cli.signals import Terminated, stoppable
from specdec_jax.errors import SpecDecError, first_line, if_out_of_memory, in_a_command

_COMMANDS = {
    "decode": "Decode each line of a file.",
    "score": "Give the model's log-probability of given outputs.",
    "tune": "Time the ways to draft on this device, and store the costs for later jobs.",
    "train": "Train a drafter from source text, or a verifier from parallel text.",
    "distill": "Decode source text once, as data for any number of training runs.",
    "eval": "Compare greedy, beam, exact and relaxed decoding in quality and speed.",
    "recipe": "Run a whole study from one config: verifier, distillation, drafter, table.",
    "bench": "Time speculative decoding against greedy decoding, and against other libraries.",
    "compile": "Check that a job compiles for TPUs or GPUs and fits them, with none here.",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="specdec", description="Fast, exact speculative decoding for encoder-decoder models."
    )
    parser.add_argument("--version", action="version", version=f"specdec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(["--version"] if "--version" in argv[:2] else argv[:1]).command
    collect_garbage_seldom()
    if name not in ("train", "recipe"):  # There, each update would have to allocate anew.
        return_freed_memory()
    try:
        with (
            in_a_command(),
            stoppable(),
            warnings.catch_warnings(),
            if_out_of_memory("use smaller sizes"),
        ):
            warnings.showwarning = _show_warning
            importlib.import_module(f"specdec_jax.cli.{name}").main(argv[1:])
    except BrokenPipeError:  # The program that reads our output has closed it.
        _exit(128 + signal.SIGPIPE)
    except SpecDecError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        _fail("interrupted", 128 + signal.SIGINT)
    except Terminated:
        _fail("terminated", 128 + signal.SIGTERM)
    except Exception as error:
        if not _among_hosts():
            raise
        traceback.print_exc()
        _fail(f"this host stops, perhaps because another has: {first_line(error)}", 1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from tqdm import tqdm

    tqdm.write(f"specdec: warning: {message}", file=sys.stderr)


def _among_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _fail(message: str, status: int = 2) -> NoReturn:
    print(f"specdec: error: {message}", file=sys.stderr, flush=True)
    _exit(status)


def _exit(status: int) -> NoReturn:
    if _among_hosts():  # An ordinary exit would wait for hosts that are waiting for this one.
        os._exit(status)
    sys.exit(status)
