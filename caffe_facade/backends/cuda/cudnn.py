"""cuDNN's legacy convolution API, by ctypes. Methods expect the context to be current."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from math import prod
from typing import Any, NamedTuple

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.passes import Operands, Pass, Task
from caffe_facade.errors import DeviceError

INSTALL_HINT = "Install the package with its [cudnn] extra, or [cudnn12] beside [cuda12]."
_P, _I = c_void_p, c_int
_ADVISE = (_I, _P, _P, _P, _P, _P, _I, _P, _P)
_MEASURE = (_I, _P, _P, _P, _P, _P, _I, _P)
_CONVOLVE = (_I, _P, _P, _P, _P, _P, _P, _P, _I, _P, c_size_t, _P, _P, _P)
# The result, and then the arguments. A test compiles this table against NVIDIA's header.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cudnnGetVersion": (c_size_t,),
    "cudnnGetErrorString": (c_char_p, _I),
    "cudnnCreate": (_I, _P),
    "cudnnDestroy": (_I, _P),
    "cudnnSetStream": (_I, _P, _P),
    "cudnnCreateTensorDescriptor": (_I, _P),
    "cudnnCreateFilterDescriptor": (_I, _P),
    "cudnnCreateConvolutionDescriptor": (_I, _P),
    "cudnnDestroyTensorDescriptor": (_I, _P),
    "cudnnDestroyFilterDescriptor": (_I, _P),
    "cudnnDestroyConvolutionDescriptor": (_I, _P),
    "cudnnSetTensorNdDescriptor": (_I, _P, _I, _I, _P, _P),
    "cudnnSetFilterNdDescriptor": (_I, _P, _I, _I, _I, _P),
    "cudnnSetConvolutionNdDescriptor": (_I, _P, _I, _P, _P, _P, _I, _I),
    "cudnnSetConvolutionGroupCount": (_I, _P, _I),
    "cudnnSetConvolutionMathType": (_I, _P, _I),
    "cudnnGetConvolutionForwardAlgorithm_v7": _ADVISE,
    "cudnnGetConvolutionBackwardDataAlgorithm_v7": _ADVISE,
    "cudnnGetConvolutionBackwardFilterAlgorithm_v7": _ADVISE,
    "cudnnGetConvolutionForwardWorkspaceSize": _MEASURE,
    "cudnnGetConvolutionBackwardDataWorkspaceSize": _MEASURE,
    "cudnnGetConvolutionBackwardFilterWorkspaceSize": _MEASURE,
    "cudnnConvolutionForward": _CONVOLVE,
    "cudnnConvolutionBackwardData": _CONVOLVE,
    "cudnnConvolutionBackwardFilter": _CONVOLVE,
}
_FLOAT, _NCHW, _CROSS_CORRELATION, _DETERMINISTIC = 0, 0, 1, 1
_DEFAULT_MATH, _FMA_MATH = 0, 3  # The default allows TF32, but never half precision.
_MOST_ADVICE = 16  # Eight algorithms, with and without tensor cores.


class _Advice(ctypes.Structure):
    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


class _Routine(NamedTuple):
    name: str
    operands: tuple[str, str, str]  # In the order of the arguments, so the result is last.
    atomic_algorithms: tuple[int, ...]  # Their sums come in a different order on each run.


_ROUTINES = {
    Pass.FORWARD: _Routine("ConvolutionForward", ("x", "weights", "y"), ()),
    Pass.INPUT_GRAD: _Routine("ConvolutionBackwardData", ("weights", "y", "x"), (0,)),
    Pass.WEIGHT_GRAD: _Routine("ConvolutionBackwardFilter", ("x", "y", "weights"), (0, 3)),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = driver.load_library("cudnn", INSTALL_HINT)
    for name, (result, *arguments) in SIGNATURES.items():
        if not hasattr(library, name):
            raise DeviceError(f"The installed cuDNN has no {name}. {INSTALL_HINT}")
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed with {_library().cudnnGetErrorString(status).decode()}.")


def available() -> bool:
    try:
        _library()
    except DeviceError:
        return False
    return True


def version() -> tuple[int, int]:
    major, rest = divmod(_library().cudnnGetVersion(), 10000)
    return major, rest // 100


class Problem:
    """A task's descriptors, for one to three spatial axes. They need no GPU."""

    def __init__(self, task: Task, tf32: bool) -> None:
        self.task, self.routine, shape = task, _ROUTINES[task.kind], task.shape
        one = (1,) * (2 - len(shape.kernel))  # cuDNN wants two axes at least.
        filters, convolution = self._create("Filter"), self._create("Convolution")
        sizes = shape.out_channels, shape.group_inputs, *one, *shape.kernel
        _call("cudnnSetFilterNdDescriptor", filters, _FLOAT, _NCHW, len(sizes), _ints(sizes))
        window = (0,) * len(one) + shape.pad, one + shape.stride, one + shape.dilation
        settings = len(sizes) - 2, *map(_ints, window), _CROSS_CORRELATION, _FLOAT
        _call("cudnnSetConvolutionNdDescriptor", convolution, *settings)
        _call("cudnnSetConvolutionGroupCount", convolution, shape.groups)
        _call("cudnnSetConvolutionMathType", convolution, _DEFAULT_MATH if tf32 else _FMA_MATH)
        x = self._tensor(shape.images, shape.in_channels, *one, *shape.in_size)
        y = self._tensor(shape.images, shape.out_channels, *one, *shape.out_size)
        first, second, result = self.in_order(Operands(x, filters, y))
        self.descriptors = first, second, convolution, result

    def in_order(self, operands: Operands) -> list[int]:
        return [getattr(operands, name) for name in self.routine.operands]

    def _tensor(self, *sizes: int) -> int:
        tensor, strides = self._create("Tensor"), [prod(sizes[n + 1 :]) for n in range(len(sizes))]
        _call(
            "cudnnSetTensorNdDescriptor", tensor, _FLOAT, len(sizes), *map(_ints, (sizes, strides))
        )
        return tensor

    def _create(self, kind: str) -> int:
        created = c_void_p()
        _call(f"cudnnCreate{kind}Descriptor", byref(created))
        destroy = getattr(_library(), f"cudnnDestroy{kind}Descriptor")
        weakref.finalize(self, destroy, created).atexit = False
        return created.value or 0


class Cudnn:
    def __init__(self, context: Context) -> None:
        self._handle = c_void_p()
        _call("cudnnCreate", byref(self._handle))
        context.release_with(self, functools.partial(_call, "cudnnDestroy", self._handle))

    def algorithms(self, problem: Problem) -> list[int]:
        """The deterministic ones, best first by cuDNN's rules. Timing would vary between runs."""
        advice, count = (_Advice * _MOST_ADVICE)(), c_int()
        arguments = *problem.descriptors, _MOST_ADVICE, byref(count), advice
        _call(f"cudnnGet{problem.routine.name}Algorithm_v7", self._handle, *arguments)
        given = advice[: count.value]
        usable = [a.algo for a in given if not a.status and a.determinism == _DETERMINISTIC]
        return [n for n in dict.fromkeys(usable) if n not in problem.routine.atomic_algorithms]

    def workspace_bytes(self, problem: Problem, algorithm: int) -> int | None:
        """None if the algorithm cannot do this, as the advice also covers other precisions."""
        size, measure = (
            c_size_t(),
            getattr(_library(), f"cudnnGet{problem.routine.name}WorkspaceSize"),
        )
        status = measure(self._handle, *problem.descriptors, algorithm, byref(size))
        return None if status else size.value

    def convolve(
        self,
        problem: Problem,
        algorithm: int,
        workspace: tuple[int, int],
        addresses: Operands,
        stream: Any,
    ) -> None:
        """`workspace` is an address and a size in bytes."""
        first, second, convolution, result = problem.descriptors
        a, b, out = problem.in_order(addresses)
        inputs = byref(c_float(1)), first, a, second, b, convolution, algorithm, *workspace
        output = byref(c_float(problem.task.accumulate)), result, out
        _call("cudnnSetStream", self._handle, int(stream))
        _call(f"cudnn{problem.routine.name}", self._handle, *inputs, *output)


def _ints(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)
