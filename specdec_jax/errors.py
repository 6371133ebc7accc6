"""The one error that users are meant to see."""

import contextlib
from collections.abc import Iterator


class SpecDecError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where known, the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpecDecError(message)


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """For calls into libraries that report a bad file or network by any kind of exception."""
    try:
        yield
    except SpecDecError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise SpecDecError(f"{problem}: {cause}") from error
