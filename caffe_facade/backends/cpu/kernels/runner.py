"""The loops in which a caller and its helper threads share a program's tasks, without the GIL."""

import platform
from typing import Any

from llvmlite import ir
from numba import boolean, int64, types
from numba.core import cgutils

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I32,
    I64,
    INTS,
    Floats,
    Ints,
    address_of,
    at,
    emit_call,
    emit_call_address,
    entries_from,
    floats_at,
    ints_at,
    primitive,
    subroutine,
)

# Threads treat numbers below 1.2e-38 as zero while they work, as arithmetic on them is so slow.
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


# A job is these words. Its steps are (kernel, index of its first argument, its first ticket),
# and a last one closes the list. Tickets number the tasks through all steps.
_STEPS, _ARGUMENTS, _TICKETS, _MEMBERS, _COUNTERS, _SCRATCH, _SCRATCH_SIZE = range(7)
_STEP_FIELDS = 3
# Counters and mailboxes are this many words apart, so that no two are on one cache line.
# The first counter holds the tasks finished; the others, how far each member's share is taken.
SPACING = 16
# A mailbox holds one of these, or the address of a job: plus one while its helper works on it.
ASLEEP, WAITING = 0, 2
# A thread's scratch begins each step with this word. A kernel may note there what the scratch
# holds, for the thread's next task.
NO_MEMO = -1
_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_SLEEPING = 4000  # About a millisecond, which outlasts the Python between passes.


@primitive(types.void(INTS, int64))
def _increase(builder: Any, counter: Any, amount: Any) -> None:
    builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(boolean(INTS, int64, int64))
def _replace(builder: Any, counter: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(counter, expected, value, "acq_rel", "acquire"), 1)


@primitive(int64(INTS))
def _observe(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.void(int64, int64, FLOATS, INTS))
def call_kernel(builder: Any, kernel: Any, task: Any, scratch: Any, arguments: Any) -> None:
    emit_call_address(builder, kernel, task, scratch, arguments)


@primitive(types.void(int64))
def _call(builder: Any, function: Any) -> None:
    emit_call_address(builder, function)


@subroutine
def _claim(taken: Ints, start: int, end: int) -> int:
    """The next free ticket from `start` to `end`, or -1."""
    while True:
        seen = _observe(taken)
        ticket = max(seen, start)
        if ticket >= end:
            return -1
        if _replace(taken, seen, ticket + 1):
            return ticket


@subroutine
def _work(job: Ints, member: int, give_way: int) -> None:
    """Returns when the job is finished. A step begins when the one before it has ended.

    A member starts on the same share of every step, whose data its cache is likely to hold, and
    then takes from the others'. No step waits for a *thread*, so a late one delays nothing.
    """
    step, members, finished = ints_at(job[_STEPS]), job[_MEMBERS], ints_at(job[_COUNTERS])
    scratch = at(floats_at(job[_SCRATCH]), member * job[_SCRATCH_SIZE])
    callers_mode = float_mode()
    set_float_mode(callers_mode | FLUSH_DENORMALS)
    while step[2] < job[_TICKETS]:
        first, end = step[2], step[_STEP_FIELDS + 2]
        arguments = entries_from(ints_at(job[_ARGUMENTS]), step[1])
        ints_at(address_of(scratch))[0] = NO_MEMO
        # A lone task is left to the caller's thread, whose cache has the small arrays.
        for other in range(member, member + members * (member == 0 or end - first > 1)):
            if _observe(finished) >= end:
                break
            share, done = other % members, 0
            taken = entries_from(finished, (1 + share) * SPACING)
            start = end - (end - first) * (members - share) // members
            stop = end - (end - first) * (members - share - 1) // members
            while True:
                ticket = _claim(taken, start, stop)
                if ticket < 0:
                    break
                call_kernel(step[0], ticket - first, scratch, arguments)
                done += 1
            if done:
                _increase(finished, done)
        spins = 0
        while _observe(finished) < end:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _call(give_way)
        step = entries_from(step, _STEP_FIELDS)
    set_float_mode(callers_mode)


@Kernel
def lead(address: int, scratch: Floats, mailboxes: Ints, give_way: int) -> None:
    """Offer a job to the helpers that are free, work on it, and see them all out of it."""
    job = ints_at(address)
    members, counters = job[_MEMBERS], ints_at(job[_COUNTERS])
    for counter in range(members + 1):
        counters[counter * SPACING] = 0
    for member in range(1, members):
        _replace(entries_from(mailboxes, member * SPACING), WAITING, address)
    _work(job, 0, give_way)
    for member in range(1, members):
        mailbox = entries_from(mailboxes, member * SPACING)
        _replace(mailbox, address, WAITING)
        while _observe(mailbox) == address + 1:
            _call(give_way)


@Kernel
def assist(member: int, scratch: Floats, mailboxes: Ints, give_way: int) -> None:
    """Take jobs from a mailbox until none has come for a while."""
    mailbox, idle = entries_from(mailboxes, member * SPACING), 0
    while idle < _YIELDS_BEFORE_SLEEPING or not _replace(mailbox, WAITING, ASLEEP):
        address = _observe(mailbox)
        if address != WAITING and _replace(mailbox, address, address + 1):
            _work(ints_at(address), member, give_way)
            _replace(mailbox, address + 1, WAITING)
            idle = 0
        else:
            _call(give_way)
            idle += 1


# These kernels call others, so that several need only one launch. `calls` has a row for each: its
# address, where in `words` its arguments begin, and its first task.
_FIELDS = 3


@Kernel
def in_turn(task: int, scratch: Floats, calls: Ints, count: int, words: Ints) -> None:
    """A task is the task of that number of every kernel."""
    for row in range(0, count * _FIELDS, _FIELDS):
        call_kernel(calls[row], task, scratch, entries_from(words, calls[row + 1]))


@Kernel
def side_by_side(task: int, scratch: Floats, calls: Ints, count: int, words: Ints) -> None:
    """The tasks are those of all kernels, laid end to end."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        if calls[middle * _FIELDS + 2] <= task:
            low = middle
        else:
            high = middle
    call = entries_from(calls, low * _FIELDS)
    call_kernel(call[0], task - call[2], scratch, entries_from(words, call[1]))
