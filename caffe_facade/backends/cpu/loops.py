"""Cuts `map` and `reduce` into tasks."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cpu import threads
from caffe_facade.backends.cpu.kernels import loops as kernels
from caffe_facade.backends.cpu.kernels import runner
from caffe_facade.backends.cpu.kernels.functions import Expression
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.memory import whole_lines
from caffe_facade.backends.cpu.program import ProgramBuilder, address_of, array_at, words_of
from caffe_facade.ops.array import Layout
from caffe_facade.ops.formula import identity, total, zero
from caffe_facade.ops.loops import Loop, Pattern, ceil_div, even_share, plan_loop
from caffe_facade.ops.protocol import Array, Stage

_TASK_ELEMENTS = 32768  # Of each array, so that a few of them fit in the L2 cache.
_MIN_COLUMNS = 256  # For a task that sums down them.
# The terms of such a task. With fewer, the parts would cost as much as the terms, and with more,
# float32 would lose digits.
_PART_TERMS = 64, 512


class Call(NamedTuple):
    """A loop with its kernel."""

    kernel: int
    loop: Loop
    share: int
    part: int
    scratch: int = 0

    @property
    def outputs(self) -> int:
        return self.loop.count(self.loop.pattern.kept)

    @property
    def terms(self) -> int:
        return self.loop.count(self.loop.pattern.summed)

    @property
    def parts(self) -> int:
        return max(1, ceil_div(self.terms, self.part))

    @property
    def tasks(self) -> int:
        return ceil_div(self.outputs, self.share) * self.parts

    @property
    def arguments(self) -> tuple[int | float, ...]:
        return self.outputs, self.share, self.terms, self.part, *self.loop.arguments


def _call_of(stage: Stage) -> Call:
    """Each task takes all the terms of its sums."""
    loop = plan_loop(address_of, stage.formula, stage.inputs, stage.outputs)
    pattern = loop.pattern
    kernel, terms = _kernel(pattern, stage.sums, stage.accumulate), loop.count(pattern.summed)
    call = Call(kernel, loop, max(1, _TASK_ELEMENTS // max(1, terms)), max(1, terms))
    if not (stage.sums and _sums_columns(pattern)):
        return call
    share = whole_lines(max(call.share, _MIN_COLUMNS))
    return call._replace(share=share, scratch=kernels.RUN * len(pattern.outputs))


def _sums_columns(pattern: Pattern) -> bool:
    return pattern.rank - 1 in pattern.kept


@functools.lru_cache(maxsize=1024)
def _kernel(pattern: Pattern, sums: bool, adds: bool) -> int:
    expression = Expression.of(pattern.formula, len(pattern.inputs))
    form = kernels.Form(expression, pattern.inputs, pattern.outputs, pattern.strides)
    if not sums:
        assert not pattern.summed
        return kernels.elementwise.address(form=form)
    kernel = kernels.column_sums if _sums_columns(pattern) else kernels.row_sums
    return kernel.address(form=form, adds=adds)


def launch(program: ProgramBuilder, stage: Stage) -> None:
    """Its arrays are `array_at` their addresses, as are those of all functions here."""
    if _is_channels_last(stage):
        stage = stage.broadcast().viewed(lambda array: array.transpose(0, 2, 1))
    _launch_in_order(program, stage)


def _launch_in_order(program: ProgramBuilder, stage: Stage) -> None:
    call = _call_of(stage)
    if stage.sums and _sums_columns(call.loop.pattern) and call.outputs:
        columns = min(call.outputs, kernels.RUN)
        most = int(np.clip(_TASK_ELEMENTS // columns, *_PART_TERMS))
        if call.terms > most:
            _launch_in_parts(program, stage.broadcast(), call.outputs, even_share(call.terms, most))
            return
    _launch_call(program, call)


def _launch_in_parts(program: ProgramBuilder, stage: Stage, outputs: int, part: int) -> None:
    """Tall columns are summed in parts, so that tasks read whole rows and all threads have work."""
    whole = stage.outputs[0]
    parts = ceil_div(whole.size // outputs, part)
    sizes = tuple(n if step else 1 for n, step in zip(whole.shape, whole.strides, strict=True))
    with program.workspace(*[parts * outputs] * len(stage.outputs)) as starts:
        partial = [array_at(start, parts, *sizes) for start in starts]
        firsts = [sums[0].broadcast_to(whole.shape) for sums in partial]
        call = _call_of(stage._replace(outputs=firsts, accumulate=False))
        _launch_call(program, call._replace(share=even_share(outputs, kernels.RUN), part=part))
        results = [out.strided(sizes, out.strides) for out in stage.outputs]
        _launch_in_order(program, stage._replace(formula=identity, inputs=partial, outputs=results))


def _launch_call(program: ProgramBuilder, call: Call) -> None:
    program.launch(call.kernel, call.tasks, *call.arguments, scratch=call.scratch)


def _is_channels_last(stage: Stage) -> bool:
    return any(array.layout is Layout.CHANNELS_LAST for array in stage.arrays)


def launch_copy(program: ProgramBuilder, source: Array, out: Array, adds: bool = False) -> None:
    launch(
        program, Stage(total, [source, out], [out]) if adds else Stage(identity, [source], [out])
    )


def launch_clear(program: ProgramBuilder, out: Array) -> None:
    launch(program, Stage(zero, [], [out]))


def launch_sum(program: ProgramBuilder, parts: Array, out: Array, adds: bool) -> None:
    """Over the first axis of `parts`, in an order that does not depend on the threads."""
    launch(program, Stage(identity, [parts], [out], sums=True, accumulate=adds))


def launch_side_by_side(program: ProgramBuilder, stages: Sequence[Stage]) -> None:
    each = list(map(_call_of, stages))
    _launch_together(program, runner.side_by_side.address, sum(c.tasks for c in each), each)


def launch_by_channel(program: ProgramBuilder, stages: Sequence[Stage]) -> None:
    """In Caffe's order, a task takes a few channels through all stages while they are cached."""
    images, channels, pixels = np.max([stage.outputs[0].shape for stage in stages], 0).tolist()
    if pixels < LANES or any(map(_is_channels_last, stages)):
        for stage in stages:
            launch(program, stage)
        return
    each = [_call_of(stage.viewed(lambda array: array.transpose(1, 0, 2))) for stage in stages]
    group = ceil_div(_TASK_ELEMENTS, images * pixels)
    if channels // group < 2 * (threads.thread_count() - 1):  # Either way gives the same bits.
        for call in each:
            _launch_call(program, call)
        return
    each = [call._replace(share=call.outputs // channels * group) for call in each]
    _launch_together(program, runner.in_turn.address, ceil_div(channels, group), each)


def _launch_together(
    program: ProgramBuilder, kernel: int, tasks: int, each: Sequence[Call]
) -> None:
    rows, words = [], list[int]()
    for call, first in zip(each, accumulate((c.tasks for c in each), initial=0), strict=False):
        rows.append((call.kernel, len(words), first))
        words += words_of(call.arguments)
    tables = program.table(rows), len(rows), program.table(words)
    program.launch(kernel, tasks, *tables, scratch=max((c.scratch for c in each), default=0))
