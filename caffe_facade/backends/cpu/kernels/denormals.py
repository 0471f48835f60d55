"""Has a thread treat numbers below 1.2e-38 as zero. Arithmetic on them can be 100 times slower."""

import platform
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils

from caffe_facade.backends.cpu.kernels.primitives import I32, I64, emit_call, primitive

_MACHINE = platform.machine().lower()
_IS_X86, _IS_ARM = _MACHINE in ("x86_64", "amd64"), _MACHINE in ("aarch64", "arm64")
# Of x86's MXCSR, one bit for inputs and one for results. Arm's FPCR has one for both.
FLUSH_DENORMALS = 1 << 6 | 1 << 15 if _IS_X86 else 1 << 24


@primitive(int64())
def float_mode(builder: Any) -> Any:
    if _IS_X86:
        word = cgutils.alloca_once(builder, I32)
        emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), word)
        return builder.zext(builder.load(word), I64)
    return emit_call(builder, "llvm.aarch64.get.fpcr", I64) if _IS_ARM else I64(0)


@primitive(types.void(int64))
def set_float_mode(builder: Any, mode: Any) -> None:
    if _IS_X86:
        word = cgutils.alloca_once_value(builder, builder.trunc(mode, I32))
        emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    elif _IS_ARM:
        emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
