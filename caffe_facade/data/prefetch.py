"""Reads batches ahead of the net, in a thread."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Position = TypeVar("Position")


class Prefetcher(Generic[Item, Position]):
    """Runs `read(position) -> (item, next position)` `depth` items ahead, `burst` at a time.

    Only the position of what has been *taken* counts, so the thread can be dropped and started
    again at any time: after an error, or in a forked child, where it does not exist.
    """

    def __init__(
        self,
        read: Callable[[Position], tuple[Item, Position]],
        start: Position,
        depth: int,
        burst: int,
    ) -> None:
        self._read, self._position, self._depth, self._burst = read, start, depth, burst
        self._worker: _Worker[Item, Position] | None = None

    @property
    def position(self) -> Position:
        """That of the next item to be taken."""
        return self._position

    def take(self) -> Item:
        worker, self._worker = self._worker, None
        if worker is None or worker.process != os.getpid():
            worker = _Worker(self._read, self._position, self._depth, self._burst)
        result = worker.take()
        if isinstance(result, BaseException):
            worker.stop()
            raise result
        item, self._position = result
        self._worker = worker
        return item

    def move_to(self, position: Position) -> None:
        """Drop what was read ahead. `read` is not running from now until the next `take`."""
        if self._worker is not None:
            self._worker.stop()
        self._worker, self._position = None, position


class _Worker(Generic[Item, Position]):
    def __init__(
        self,
        read: Callable[[Position], tuple[Item, Position]],
        start: Position,
        depth: int,
        burst: int,
    ) -> None:
        self.process = os.getpid()
        self._results: queue.SimpleQueue[tuple[Item, Position] | BaseException] = (
            queue.SimpleQueue()
        )
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._burst, self._taken = burst, 0
        self._request(depth + burst - 1)
        # The thread holds no reference to this object, so dropping the net ends it.
        arguments = read, start, self._requests, self._results
        thread = threading.Thread(
            target=_work, args=arguments, name="caffe_facade-data", daemon=True
        )
        thread.start()
        self.stop = weakref.finalize(self, _stop, thread, self._requests)

    def take(self) -> tuple[Item, Position] | BaseException:
        result = self._results.get()
        self._taken += 1
        if self._taken % self._burst == 0:
            self._request(self._burst)
        return result

    def _request(self, count: int) -> None:
        for _ in range(count):
            self._requests.put(True)


def _work(
    read: Callable[[Position], tuple[Item, Position]],
    position: Position,
    requests: queue.SimpleQueue[bool],
    results: queue.SimpleQueue[tuple[Item, Position] | BaseException],
) -> None:
    try:
        while requests.get():
            item, position = read(position)
            results.put((item, position))
    except BaseException as error:
        results.put(error)


def _stop(thread: threading.Thread, requests: queue.SimpleQueue[bool]) -> None:
    if not thread.is_alive():
        return
    try:
        while requests.get_nowait():
            pass
    except queue.Empty:
        requests.put(False)
    if thread is not threading.current_thread():  # The garbage collector runs in any thread.
        thread.join()
