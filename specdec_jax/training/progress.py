"""Shows progress on standard error. In a log file, a bar becomes an occasional line."""

import sys
from typing import Any

from tqdm.auto import tqdm

from specdec_jax.runtime import hosts

_LOG_SECONDS = 30


class _Lines:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def say(line: str) -> None:
    """Prints a line from the first host, above any progress bar."""
    if not hosts.is_first():
        return
    if sys.stderr.isatty():
        tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


def progress_bar(name: str, total: float, **settings: Any) -> tqdm:
    """Only the first host shows it."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        settings |= {"file": _Lines(), "mininterval": _LOG_SECONDS, "maxinterval": 10**6}
    return tqdm(desc=name, total=total, disable=not hosts.is_first(), **settings)
