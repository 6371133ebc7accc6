"""A thread that keeps the device busy while the caller tokenizes, detokenizes and writes.

Asynchronous dispatch is not enough, since a program with a loop blocks its caller on a GPU.
"""

import concurrent.futures
import queue
import threading
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class Worker(Generic[T]):
    """Runs through an iterator of lists in a thread. Leaving its context stops it after a list."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "specdec-device")
        self._lists: queue.SimpleQueue[list[T] | None] = queue.SimpleQueue()
        self._task: concurrent.futures.Future[None] | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stopped.set()
        self._thread.shutdown()

    def start(self, lists: Iterator[list[T]]) -> None:
        """Starts to run through the iterator. `results` must be read to its end before the next."""
        self._task = self._thread.submit(self._run, lists)

    def results(self) -> Iterator[T]:
        """Yields the items of the started work as they come, and raises any error that it met."""
        task, self._task = self._task, None
        if task is not None:
            for items in iter(self._lists.get, None):
                yield from items
            task.result()

    def _run(self, lists: Iterator[list[T]]) -> None:
        try:
            for items in lists:
                self._lists.put(items)
                if self._stopped.is_set():
                    break
        finally:
            self._lists.put(None)
