"""Contenders, each in a process of its own, that take turns so that noise slows all alike.

A contender is a module with `trainer(...)`, which returns a function that takes so many steps and
gives the last loss. This file imports no runtime, so a process's memory is its contender's alone.
"""

import importlib
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TURN_SECONDS = 0.4


class Contender:
    def __init__(self, module: str) -> None:
        self._module, self._count = module, 1
        self._process = subprocess.Popen(
            [sys.executable, __file__, module], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.loss = self.peak_mib = 0.0

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def load(self, *arguments: Any) -> float:
        """Returns the seconds that it took, as the other methods do."""
        return self._ask(arguments)

    def step(self, count: int = 1) -> float:
        return self._ask(count) / count

    def take_turn(self) -> float:
        time.sleep(0.25)  # The other's threads spin for a while.
        seconds = self.step(self._count)
        self._count = max(1, round(TURN_SECONDS / seconds))
        return seconds

    def _ask(self, request: object) -> float:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            seconds, self.loss, self.peak_mib = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            sys.exit(f"{self._module} stopped with status {self._process.wait()}.")
        return seconds


def seconds_a_step(field: Sequence[Contender], rounds: int) -> list[float]:
    """Each one's median, after a round that finds how many steps fill a turn."""
    _, *turns = [[contender.take_turn() for contender in field] for _ in range(1 + rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _peak_mib() -> float:
    if sys.platform == "linux":  # getrusage would count the parent's memory too.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    import psutil

    return psutil.Process().memory_info().peak_wset / 2**20


def _serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a runtime prints must not mix with the answers.
    module, step = importlib.import_module(name), None
    while sys.stdin.buffer.peek():
        request, start, loss = pickle.load(sys.stdin.buffer), time.perf_counter(), 0.0
        if isinstance(request, int):
            loss = step(request)
        else:
            step = module.trainer(*request)
        pickle.dump((time.perf_counter() - start, loss, _peak_mib()), answers)


if __name__ == "__main__":
    _serve(sys.argv[1])
