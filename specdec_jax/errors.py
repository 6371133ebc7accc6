"""The one error that users are meant to see."""


class SpecDecError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where known, the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpecDecError(message)
