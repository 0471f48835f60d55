"""Compares a fast kernel with the plain ones, on random data, before it is trusted with a net."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.memory import CudaMemory, sparing_workspaces
from caffe_facade.backends.cuda.program import ProgramBuilder, Resources
from caffe_facade.errors import DeviceError
from caffe_facade.ops.array import DType, packed, unpacked
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES, Array, HostArray, Resolver
from caffe_facade.util import glog

ELEMENTS = 2**18  # Enough for a trial to use many blocks, each of which loops.
_TOLERANCES = {DType.FLOAT32: 1e-3, DType.BFLOAT16: 2e-2}  # Shares of the largest result.
_verdicts: dict[tuple[object, ...], bool] = {}  # For the whole process.


def agree(
    program: ProgramBuilder,
    what: str,
    key: object,
    arrays: Sequence[Array],
    record: Callable[[Resolver, ProgramBuilder, bool], None],
) -> bool:
    """Whether `record` leaves the same in all the `arrays` with the fast kernel as without it.

    They get memory of their own for that, once for each `key`. A warning says `what` is dropped.
    If there is no room for that, the answer is no, but only for this time.
    """
    libraries = program.resources.libraries
    if (known := (libraries.context, what, key)) not in _verdicts:
        starts = _random_contents(arrays)

        def results(is_fast: bool) -> dict[Hashable, HostArray]:
            memory = {at: CudaMemory(libraries.context, words.size) for at, words in starts.items()}
            for at, words in starts.items():
                memory[at].upload(words)
            builder = ProgramBuilder(Resources(libraries))
            record(lambda array: _address(memory, array), builder, is_fast)
            builder.finish()()
            found = {at: np.empty_like(words) for at, words in starts.items()}
            for at, words in found.items():
                memory[at].download(words)
            return found

        try:
            with sparing_workspaces():
                expected = results(is_fast=False)
                fault = _difference(arrays, results(is_fast=True), expected)
        except OutOfMemory:
            return False
        except DeviceError as error:
            fault = str(error)
        _verdicts[known] = not fault
        if fault:
            glog.warn_once(what, f"The fast kernel for {what} is dropped for plain ones: {fault}")
    return _verdicts[known]


def _random_contents(arrays: Sequence[Array]) -> dict[Hashable, HostArray]:
    """Multiples of 1/8, so that short formulas are exact, and no comparison hangs on rounding.

    Vectors are positive, as they often are variances.
    """
    random, sizes = np.random.default_rng(0), dict[Hashable, tuple[int, Array]]()
    for array in arrays:
        count, first = sizes.get(array.storage, (0, array))
        sizes[array.storage] = (
            max(count, ceil_div(array.extent.stop, FLOAT_BYTES) * FLOAT_BYTES),
            first,
        )
    contents = {}
    for storage, (count, first) in sizes.items():
        eighths = random.integers(2 if first.is_broadcast else -8, 17, count, np.int8)
        contents[storage] = packed(eighths / np.float32(8), first.dtype)
    return contents


def _address(memory: dict[Hashable, CudaMemory], array: Array) -> int:
    return memory[array.storage].address + array.offset * array.dtype.size


def _difference(
    arrays: Sequence[Array], actual: dict[Hashable, HostArray], expected: dict[Hashable, HostArray]
) -> str:
    tolerance = max(_TOLERANCES[array.dtype] for array in arrays)
    for storage, dtype in {array.storage: array.dtype for array in arrays}.items():
        found, wanted = unpacked(actual[storage], dtype), unpacked(expected[storage], dtype)
        if np.array_equal(found, wanted):
            continue
        largest = float(np.abs(wanted, where=np.isfinite(wanted), out=np.ones_like(wanted)).max())
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(found, wanted, 0, tolerance * max(largest, 1), equal_nan=True)
        if wrong.any():
            return f"it gives {found[wrong][0]:.6g} in place of {wanted[wrong][0]:.6g}."
    return ""
