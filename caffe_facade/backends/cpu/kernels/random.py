"""Philox4x32-10 (Salmon and others, 2011): each group of four numbers depends on a counter."""

from numba import float32, uint64

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, Ints, bits_of_float

_WORD, _HALF, _SPARE_BITS = uint64(0xFFFFFFFF), uint64(32), uint64(8)
_MULTIPLIER_0, _MULTIPLIER_1 = uint64(0xD2511F53), uint64(0xCD9E8D57)
_KEY_STEP_0, _KEY_STEP_1 = uint64(0x9E3779B9), uint64(0xBB67AE85)
_UNIT = float32(2.0**-24)
TASK_NUMBERS = 4096


@Kernel
def uniform(task: int, scratch: Floats, state: Floats, out: Floats, count: int) -> None:
    key_0, key_1 = uint64(bits_of_float(state[0])) & _WORD, uint64(bits_of_float(state[1])) & _WORD
    low, high = uint64(bits_of_float(state[2])) & _WORD, uint64(bits_of_float(state[3])) & _WORD
    first = task * TASK_NUMBERS
    length = min(TASK_NUMBERS, count - first)
    for group in range((length + 3) // 4):
        a, b, c, d = uint64(first // 4 + group) & _WORD, uint64(0), low, high
        k0, k1 = key_0, key_1
        for _ in range(10):
            p, q = _MULTIPLIER_0 * a, _MULTIPLIER_1 * c
            a, b, c, d = (q >> _HALF) ^ b ^ k0, q & _WORD, (p >> _HALF) ^ d ^ k1, p & _WORD
            k0, k1 = (k0 + _KEY_STEP_0) & _WORD, (k1 + _KEY_STEP_1) & _WORD
        scratch[4 * group] = float32(a >> _SPARE_BITS) * _UNIT
        scratch[4 * group + 1] = float32(b >> _SPARE_BITS) * _UNIT
        scratch[4 * group + 2] = float32(c >> _SPARE_BITS) * _UNIT
        scratch[4 * group + 3] = float32(d >> _SPARE_BITS) * _UNIT
    for i in range(length):
        out[first + i] = scratch[i]


@Kernel
def advance(task: int, scratch: Floats, state: Ints) -> None:
    state[1] += 1
