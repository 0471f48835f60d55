"""Spreads the images of a batch over threads. Pillow and NumPy work on them without the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from caffe_facade.backends.cpu.threads import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 8  # More would only wait for the GIL.
_MIN_VALUES = 2**14  # A smaller image is mostly work for the interpreter.


def map_images(
    function: Callable[[Item], Result], items: Sequence[Item], image_size: int = _MIN_VALUES
) -> list[Result]:
    """As `list(map(function, items))`, down to which error is raised.

    Starting a thread costs less than one image, so none is kept for a fork to lose.
    """
    helper_count = min(thread_count(), _MAX_THREADS, len(items)) - 1
    if helper_count < 1 or image_size < _MIN_VALUES:
        return list(map(function, items))
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = function(item)
            except Exception as error:
                errors[number] = error

    helpers = [
        threading.Thread(target=work, name="caffe_facade-images", daemon=True)
        for _ in range(helper_count)
    ]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # This frame and the error would keep each other, and the net, alive.
    return [results[number] for number in range(len(items))]
