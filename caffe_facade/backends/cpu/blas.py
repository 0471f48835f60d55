"""SciPy's BLAS, called from inside kernels and held to one thread meanwhile.

BLAS's own pool would compete with the team for the same cores.
"""

import functools
import os
import threading
from typing import Any

import threadpoolctl
from numba.extending import get_cython_function_address

from caffe_facade.backends.cpu.kernels.gemm import gemm_block
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.backends.exclusion import undisturbed
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import Program

# Each block packs its inputs again, so blocks must be large to pay for that.
_SMALLEST_SIDE = 128
_SMALLEST_PRODUCT = 2**21
_MOST_BLOCKS = 32


def launch_gemm(
    program: ProgramBuilder,
    addresses: tuple[int, int, int],
    transposes: tuple[bool, bool],
    sizes: tuple[int, int, int],
    accumulate: bool,
) -> None:
    m, n, k = sizes
    if m * n == 0:
        return
    side = max(m, n)
    blocks = max(
        1, min(_MOST_BLOCKS, ceil_div(side, _SMALLEST_SIDE), m * n * k // _SMALLEST_PRODUCT)
    )
    blocks = 1 << (blocks.bit_length() - 1)  # A power of two divides evenly among most teams.
    share = 16 * ceil_div(side, 16 * blocks)
    block = (share, n) if m > n else (m, share)
    arguments = (_sgemm(), *addresses, *transposes, float(accumulate), *sizes, *block)
    program.launch(gemm_block.address, ceil_div(side, share), *arguments)


@functools.cache
def _sgemm() -> int:
    with undisturbed():  # It imports SciPy's linear algebra.
        return int(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))


@functools.cache
def _libraries() -> list[Any]:
    _sgemm()  # Only loaded libraries are found.
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(counts: list[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        library.set_num_threads(count)
        # threadpoolctl 3.8 would otherwise ignore all other threads' calls from now on.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


class _SingleThreadedBlas:
    """Limits BLAS while any program runs, and then gives the user's own setting back."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._settings: list[int] = []

    def run(self, program: Program) -> None:
        with self._lock:
            if not self._running:
                self._settings = [library.get_num_threads() for library in _libraries()]
                _set_threads([1] * len(self._settings))
            self._running += 1
        try:
            program()
        finally:
            with self._lock:
                self._running -= 1
                if not self._running:
                    _set_threads(self._settings)


SINGLE_THREADED_BLAS = _SingleThreadedBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SINGLE_THREADED_BLAS.reset)
