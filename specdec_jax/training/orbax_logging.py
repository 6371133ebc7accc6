"""Hides the tracebacks that Orbax's threads print for a failure which we report in one message."""

import logging
import sys
import threading
from collections.abc import Callable


def silence_orbax() -> Callable[[], None]:
    """Returns a function that puts the loggers and the exception hooks back as they were."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("absl", "asyncio"))}
    thread_hook, unraisable_hook = threading.excepthook, sys.unraisablehook

    def report_other_threads(event: threading.ExceptHookArgs) -> None:
        if not type(event.thread).__module__.startswith("orbax"):
            thread_hook(event)

    def report_other_errors(event: "sys.UnraisableHookArgs") -> None:
        # The remaining writes of a failed save end later, and find their event loop closed.
        if str(event.exc_value) != "Event loop is closed":
            unraisable_hook(event)

    def restore() -> None:
        threading.excepthook, sys.unraisablehook = thread_hook, unraisable_hook
        for logger, level in levels.items():
            logger.setLevel(level)

    threading.excepthook, sys.unraisablehook = report_other_threads, report_other_errors
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    return restore
