"""The one error that users are meant to see, and the wording of errors and warnings.

A message names each option by its flag. Outside a command, the flags are shown as Python keywords.
"""

import contextlib
import difflib
import importlib.util
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator

# A quoted command or value is matched first, so that a flag inside it stays as it is.
_QUOTE_OR_FLAG = re.compile(r"`[^`]*`|(?<!\w)'[^']*'|(?<![^\s(])--(?P<name>[a-z][a-z0-9-]*)")
_is_command = False


class SpecDecError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where known, the fix."""

    def __init__(self, message: str):
        super().__init__(for_the_user(message))


@contextlib.contextmanager
def in_a_command() -> Iterator[None]:
    """Keeps the flags in the messages of every thread, while a command runs."""
    global _is_command
    earlier, _is_command = _is_command, True
    try:
        yield
    finally:
        _is_command = earlier


def for_the_user(message: str) -> str:
    """Returns the message with `top_k` for --top-k, unless a command is running."""
    if _is_command:
        return message

    def as_keyword(found: re.Match[str]) -> str:
        return found[0] if found["name"] is None else f"`{found['name'].replace('-', '_')}`"

    return _QUOTE_OR_FLAG.sub(as_keyword, message)


def warn(message: str, stacklevel: int = 1) -> None:
    warnings.warn(for_the_user(message), stacklevel=stacklevel + 1)


def require(condition: object, message: str) -> None:
    """Raises a `SpecDecError` with the message unless the condition holds."""
    if not condition:
        raise SpecDecError(message)


def flag(name: str) -> str:
    """Returns the flag for an option's name: --top-k for top_k."""
    return f"--{name.replace('_', '-')}"


def option(name: str, value: object) -> str:
    """Returns an option with its value, as the user would type it in a command or in Python."""
    if not _is_command:
        return f"{name}={value!r}"
    if value is True:
        return flag(name)
    values = value if isinstance(value, list) else [value]
    return " ".join([flag(name), *map(str, values)])


def flag_names(argv: list[str]) -> list[str]:
    """Returns the names of the options that a command line gives."""
    return [word.partition("=")[0][2:].replace("-", "_") for word in argv if word[:2] == "--"]


def require_extra(user: str, extra: str, *modules: str) -> None:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    require(
        not missing,
        f"{user} needs {', '.join(missing)}; install the extra, as in pip install '.[{extra}]'",
    )


def shown(value: object) -> str:
    """Returns a short form of any value, for a message."""
    huge = isinstance(value, int) and value.bit_length() > 128  # Python cannot print all.
    return "a huge number" if huge else reprlib.repr(value)


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turns any exception of a library call into a `SpecDecError` that starts with `problem`."""
    try:
        yield
    except SpecDecError:
        raise
    except Exception as error:
        raise SpecDecError(f"{problem}: {first_line(error)}") from error


@contextlib.contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Turns running out of memory into a `SpecDecError` with this advice.

    XLA has no class for that error, and raises it as either of two others.
    """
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
