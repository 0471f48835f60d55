"""Reads batches ahead of the net, in a thread."""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from caffe_facade.formats import hdf5

Item = TypeVar("Item")
Position = TypeVar("Position")
_PATIENCE_SECONDS = 2.0
_THREAD_NAME = "caffe_facade-data"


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
        self._in_step = False  # Whether the worker's next item is that at `position`.

    @property
    def position(self) -> Position:
        """That of the next item to be taken."""
        return self._position

    def take(self) -> Item:
        if not (self._in_step and self._worker and self._worker.process == os.getpid()):
            self.move_to(self._position)
            self._worker = _Worker(self._read, self._position, self._depth, self._burst)
        self._in_step = False
        item, self._position = self._worker.take()
        self._in_step = True
        return item

    def peek(self) -> Item | None:
        """What `take` will give, if that has been read already."""
        is_served = self._in_step and self._worker and self._worker.process == os.getpid()
        self._in_step = False  # In case of a Ctrl-C, as in `take`.
        item = self._worker.peek() if is_served and self._worker else None
        self._in_step = bool(is_served)
        return item

    def move_to(self, position: Position) -> None:
        """Drop what was read ahead. `read` is not running from now until the next `take`."""
        self._in_step = False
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
        self.process: int | None = os.getpid()  # That which it serves.
        self._results: queue.SimpleQueue[tuple[Item, Position] | BaseException] = (
            queue.SimpleQueue()
        )
        self._peeked: list[tuple[Item, Position] | BaseException] = []  # One at most.
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._burst, self._taken = burst, 0
        self._request(depth + burst - 1)
        # The thread holds no reference to this object, so dropping the net ends it.
        ended = threading.Event()
        arguments = read, start, self._requests, self._results, ended
        thread = threading.Thread(target=_work, args=arguments, name=_THREAD_NAME, daemon=True)
        thread.start()
        self.stop = partial(_stop, thread, self._requests, ended, os.getpid())
        # The read may be stuck on a dead disk, or need a lock that the finalizing thread holds.
        weakref.finalize(self, self.stop, _PATIENCE_SECONDS).atexit = False
        _workers.add(self)

    def peek(self) -> Item | None:
        if not self._peeked and not self._results.empty():
            self._peeked.append(self._results.get())
        return next((result[0] for result in self._peeked if isinstance(result, tuple)), None)

    def take(self) -> tuple[Item, Position]:
        result = self._peeked.pop() if self._peeked else self._results.get()
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # Or the error and this frame would keep each other, and the net.
        self._taken += 1
        if self._taken % self._burst == 0:
            self._request(self._burst)
        return result

    def _request(self, count: int) -> None:
        for _ in range(count):
            self._requests.put(True)


_workers: "weakref.WeakSet[_Worker[Any, Any]]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    try:
        for worker in list(_workers):
            worker.process = None  # A later exit handler may still run its net.
            worker.stop(_PATIENCE_SECONDS)
    finally:
        if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
            hdf5.shut_out_other_threads()


def _work(
    read: Callable[[Position], tuple[Item, Position]],
    position: Position,
    requests: queue.SimpleQueue[bool],
    results: queue.SimpleQueue[tuple[Item, Position] | BaseException],
    ended: threading.Event,
) -> None:
    try:
        while requests.get():
            item, position = read(position)
            results.put((item, position))
    except BaseException as error:
        results.put(error)
    finally:
        ended.set()


def _stop(
    thread: threading.Thread,
    requests: queue.SimpleQueue[bool],
    ended: threading.Event,
    process: int,
    seconds: float | None = None,
) -> None:
    if process != os.getpid():
        return
    try:
        while True:
            requests.get_nowait()
    except queue.Empty:
        requests.put(False)
    # The garbage collector runs in any thread. A join that Ctrl-C cuts short cannot be repeated.
    if thread is not threading.current_thread() and ended.wait(seconds):
        thread.join(seconds)
