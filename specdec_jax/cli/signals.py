"""Makes sure that Ctrl-C and SIGTERM stop a command, as exceptions, so that files are closed."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator


class Terminated(BaseException):
    """This is raised on SIGTERM."""


_SIGNALS: dict[type[BaseException], int] = {
    KeyboardInterrupt: signal.SIGINT,
    Terminated: signal.SIGTERM,
}
_AGAIN_SECONDS = 0.1  # A dropped signal is sent again after this, once the callback has returned.


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Raises `Terminated` on SIGTERM, and sends a signal again if Python dropped its exception.

    Python drops an exception that is raised in a callback of the garbage collector, and JAX has
    such a callback.
    """

    def dropped(event: "sys.UnraisableHookArgs") -> None:
        if number := _SIGNALS.get(event.exc_type):
            timer = threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number))
            timer.daemon = True
            timer.start()
        else:
            previous_hook(event)

    previous_hook, sys.unraisablehook = sys.unraisablehook, dropped
    previous_handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if sys.unraisablehook is dropped:
            sys.unraisablehook = previous_hook


def _terminate(*_: object) -> None:
    raise Terminated
