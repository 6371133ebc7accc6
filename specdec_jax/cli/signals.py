"""Makes sure that Ctrl-C and SIGTERM stop a command, as exceptions, so that files are closed."""

import contextlib
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Any

from specdec_jax.errors import SpecDecError


class Interrupted(KeyboardInterrupt):
    """This is raised on Ctrl-C. Unlike its base class, it can be referred to weakly."""


class Terminated(BaseException):
    """This is raised on SIGTERM."""


_EXCEPTIONS: dict[int, type[BaseException]] = {
    signal.SIGINT: Interrupted,
    signal.SIGTERM: Terminated,
}
STOPPED_STATUSES = [128 + number for number in _EXCEPTIONS]
_AGAIN_SECONDS = 0.1  # A signal that could not take effect is sent again after this.
_MOST_SIGNALS = 3  # This many end the process at once, as SIGKILL would.
_LOADING_AN_EXTENSION = (
    ExtensionFileLoader.create_module.__code__,
    ExtensionFileLoader.exec_module.__code__,
)


class Signals:
    """Handles both signals from its creation until `restore`.

    The first signal raises an exception. A second raises none, since that would cut short the
    closing of files. A third is the way out if closing them hangs.
    """

    def __init__(self) -> None:
        self._first: int | None = None
        self._count = 0
        self._may_raise = self._is_unwinding = False
        self._timer: threading.Timer | None = None
        self._earlier: dict[int, Any] = {
            number: signal.signal(number, self._handle)
            for number in _EXCEPTIONS
            if signal.getsignal(number)
            != signal.SIG_IGN  # A shell's background job ignores Ctrl-C.
        }

    def restore(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """Ends with the signal's exception, even if a library has replaced it with another."""

        def dropped(event: "sys.UnraisableHookArgs") -> None:
            if event.exc_type not in _EXCEPTIONS.values():
                earlier_hook(event)

        earlier_hook, sys.unraisablehook = sys.unraisablehook, dropped
        try:
            self._may_raise = True
            yield
        except Exception as error:
            # An error of ours, such as a full disk, says more than that the command was stopped.
            if self._first is None or isinstance(error, SpecDecError):
                raise
        finally:
            self._may_raise = False
            if self._timer:
                self._timer.cancel()
            if sys.unraisablehook is dropped:
                sys.unraisablehook = earlier_hook
        if self._first is not None:
            raise _EXCEPTIONS[self._first]

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._first = self._first or number
        self._count += 1
        if self._count >= _MOST_SIGNALS:
            os._exit(128 + self._first)
        if self._is_unwinding or not self._may_raise:
            return
        if any(each.f_code in _LOADING_AN_EXTENSION for each, _ in traceback.walk_stack(frame)):
            self._send_again(self._first)  # Some extensions abort on an exception while they load.
        else:
            raise self._watched_exception(self._first)

    def _watched_exception(self, number: int) -> BaseException:
        """Returns the signal's exception. If it is freed before the command ends, it was dropped.

        Python drops one that is raised in a callback of the garbage collector, and JAX has such a
        callback. A library's bare `except` drops one too.
        """
        exception, self._is_unwinding = _EXCEPTIONS[number](), True
        weakref.finalize(exception, self._send_again, number)
        return exception

    def _send_again(self, number: int) -> None:
        if not self._may_raise:
            return
        self._count, self._is_unwinding = self._count - 1, False
        self._timer = threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), number))
        self._timer.daemon = True
        self._timer.start()
