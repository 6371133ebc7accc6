"""A thread that keeps the device busy, while the caller tokenizes, detokenizes and writes.

Asynchronous dispatch is not enough, since a program with a loop blocks its caller on a GPU.
"""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def worker() -> Iterator[Callable[[Iterator[list[T]]], Iterator[T]]]:
    """Gives a function that starts to take lists from an iterator, and yields their items.

    On leaving, the work stops after its current list.
    """
    stopped = threading.Event()

    def take(lists: Iterator[list[T]], results: queue.SimpleQueue[Any]) -> None:
        try:
            for items in lists:
                results.put(items)
                if stopped.is_set():
                    break
        finally:
            results.put(None)

    def give(results: queue.SimpleQueue[Any], task: concurrent.futures.Future[None]) -> Iterator[T]:
        for items in iter(results.get, None):
            yield from items
        task.result()

    def start(lists: Iterator[list[T]]) -> Iterator[T]:
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        return give(results, thread.submit(take, lists, results))

    with concurrent.futures.ThreadPoolExecutor(1, "specdec-device") as thread:
        try:
            yield start
        finally:
            stopped.set()
