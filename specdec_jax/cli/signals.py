"""Makes sure that Ctrl-C and SIGTERM stop a command, as exceptions, so that files are closed."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator


class Terminated(BaseException):
    """SIGTERM."""


_SIGNALS: dict[type[BaseException], int] = {
    KeyboardInterrupt: signal.SIGINT,
    Terminated: signal.SIGTERM,
}
_AGAIN_SECONDS = 0.1


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Python drops an exception raised in a callback of the garbage collector, and JAX has one.

    So a signal that lands there is sent again, once the callback has had time to return.
    """

    def dropped(event: "sys.UnraisableHookArgs") -> None:
        if number := _SIGNALS.get(event.exc_type):
            timer = threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number))
            timer.daemon = True
            timer.start()
        else:
            hook(event)

    hook, sys.unraisablehook = sys.unraisablehook, dropped
    handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if sys.unraisablehook is dropped:
            sys.unraisablehook = hook


def _terminate(*_: object) -> None:
    raise Terminated
