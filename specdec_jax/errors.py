"""The one error that users are meant to see."""

import contextlib
import difflib
import importlib.util
import re
import reprlib
from collections.abc import Iterable, Iterator


class SpecDecError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where known, the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpecDecError(message)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def flag_names(argv: list[str]) -> list[str]:
    return [word.partition("=")[0][2:].replace("-", "_") for word in argv if word[:2] == "--"]


def require_extra(user: str, extra: str, *modules: str) -> None:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    require(
        not missing,
        f"{user} needs {', '.join(missing)}; install the extra, as in pip install '.[{extra}]'",
    )


def shown(value: object) -> str:
    """For a message: short, whatever the value."""
    huge = isinstance(value, int) and value.bit_length() > 128  # Python refuses to print some
    return "a huge number" if huge else reprlib.repr(value)


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """For calls into libraries that report a bad file or network by any kind of exception."""
    try:
        yield
    except SpecDecError:
        raise
    except Exception as error:
        raise SpecDecError(f"{problem}: {first_line(error)}") from error


@contextlib.contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """XLA has no class for this error, and raises it as either of two others."""
    try:
        yield
    except SpecDecError:
        raise
    except (MemoryError, RuntimeError, ValueError) as error:
        said = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
        if said or isinstance(error, MemoryError):
            raise SpecDecError(f"out of memory; {advice} ({first_line(error)})") from error
        raise


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
