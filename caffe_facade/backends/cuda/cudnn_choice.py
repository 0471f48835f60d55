"""Chooses the cuDNN engine for a pass, and splits the batch if no engine has room for all of it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from caffe_facade.backends.cuda.cudnn import HeurMode, NumericalNote
from caffe_facade.backends.cuda.cudnn_engines import ALIGNMENT, EngineConfig, Ranking, RankingLookup
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.passes import Operands, Pass, Task
from caffe_facade.errors import DeviceError
from caffe_facade.ops.array import DType
from caffe_facade.ops.loops import ceil_div

# Such engines give other bits on each run, or compute in 16 bits.
_UNWANTED_NOTES = {
    NumericalNote.NONDETERMINISTIC,
    NumericalNote.DOWN_CONVERT_INPUTS,
    NumericalNote.REDUCED_PRECISION_REDUCTION,
}
_SMALL_COPY_BYTES = 2**22  # Less takes a few microseconds, and cuDNN has weighed that.


class Call(NamedTuple):
    """An engine's work on some of a batch's images."""

    engine: EngineConfig
    offsets: Operands  # In bytes, to the first of those images.


class Choice(NamedTuple):
    calls: list[Call]
    why_off_tensor_cores: str = ""  # Only if they were wanted.

    def __str__(self) -> str:
        engines = [call.engine for call in self.calls]
        numbers = "/".join(dict.fromkeys(str(engine.number) for engine in engines))
        cores = "on" if all(engine.uses_tensor_cores for engine in engines) else "off"
        workspace = max(engine.workspace_bytes for engine in engines) / 2**20
        return (
            f"engine {numbers}, {cores} the tensor cores, {workspace:.0f} MiB of workspace"
            + f", {engines[0].task.shape.images} images at a time" * (len(engines) > 1)
        )


class Chooser:
    """Nothing is timed, so equal limits on one card give equal choices, and equal bits."""

    def __init__(
        self,
        rankings: RankingLookup,
        tf32: bool,
        workspace_limit: int,
        check: Callable[[EngineConfig], None],
    ) -> None:
        """`check` raises `DeviceError` about an engine that is not to be trusted."""
        self._rankings, self._tf32 = rankings, tf32
        self.workspace_limit, self._check = workspace_limit, check

    def choose(self, task: Task) -> Choice:
        """Raises `DeviceError` if no engine will do, or `OutOfMemory` if none has room."""
        if not self._allows_tensor_cores(task):
            return Choice(self._calls(task, lambda engine: not engine.uses_tensor_cores))
        reason = ""
        # A depthwise convolution has too little arithmetic to gain from tensor cores.
        if not task.is_depthwise:
            try:
                return Choice(self._calls(task, _is_ranked_for_tensor_cores))
            except DeviceError as error:
                reason = str(error)
        calls = self._calls(task, lambda engine: True)
        return Choice(calls, "" if all(call.engine.uses_tensor_cores for call in calls) else reason)

    def candidates(
        self, task: Task, wanted: Callable[[EngineConfig], bool]
    ) -> Iterator[EngineConfig]:
        """All that are `wanted` and could take the whole batch, but for cuDNN's last resorts."""
        for engine in takewhile(lambda e: e.rank[0] is not HeurMode.FALLBACK, self._rankings(task)):
            is_allowed = self._allows_tensor_cores(task) or not engine.uses_tensor_cores
            if not is_allowed or engine.notes & _UNWANTED_NOTES or not wanted(engine):
                continue
            try:
                if engine.workspace_bytes > self.workspace_limit:
                    continue
                self._check(engine)
            except DeviceError:
                continue
            yield engine

    def _allows_tensor_cores(self, task: Task) -> bool:
        return self._tf32 or task.dtype is DType.BFLOAT16

    def _calls(self, task: Task, suits: Callable[[EngineConfig], bool]) -> list[Call]:
        *larger, smallest = _batch_sizes(task)
        for images in larger:
            try:
                return [Call(self._best(part, suits), at) for part, at in _split(task, images)]
            except OutOfMemory:
                continue
        return [Call(self._best(part, suits), at) for part, at in _split(task, smallest)]

    def _best(self, task: Task, suits: Callable[[EngineConfig], bool]) -> EngineConfig:
        ranking, reasons, needs = self._rankings(task), [], []
        distrusted: set[int] = set()  # An engine that failed is not tried with other settings.
        for engine in _in_order_of_preference(ranking, task, suits):
            if engine.number in distrusted:
                continue
            try:
                if engine.workspace_bytes > self.workspace_limit:
                    needs.append(engine.workspace_bytes)
                    continue
                distrusted.add(engine.number)  # Unless the check passes.
                self._check(engine)
                return engine
            except OutOfMemory:
                raise
            except DeviceError as error:
                reasons.append(f"Engine {engine.number} is unfit: {error}")
        if needs:
            shortage = (
                f"For a batch of {task.shape.images}, an engine needs {min(needs) / 2**20:.1f} MiB "
                f"of workspace, and there is room for {self.workspace_limit / 2**20:.1f}."
            )
            raise OutOfMemory(" ".join([*reasons[:1], shortage]))
        raise DeviceError([*reasons, *ranking.refusals, "cuDNN offers no such engine."][0])


def _in_order_of_preference(
    ranking: Ranking, task: Task, suits: Callable[[EngineConfig], bool]
) -> Iterator[EngineConfig]:
    """cuDNN's own, except that channels-last activations should not be copied yet again."""
    put_off: list[EngineConfig] = []
    for engine in ranking:
        if engine.notes & _UNWANTED_NOTES or not suits(engine):
            continue
        is_last_resort = engine.rank[0] is HeurMode.FALLBACK
        if task.adds_bias and (is_last_resort or engine.is_compiled_at_run_time):
            continue  # A pass of our own for the bias is better than those.
        if task.channels_last and not is_last_resort and _is_second_best(engine):
            put_off.append(engine)
            continue
        if is_last_resort:
            yield from put_off
            put_off = []
        yield engine
    yield from put_off


def _is_second_best(engine: EngineConfig) -> bool:
    """Whether its workspace could hold a copy of an activation, or it would take seconds to ask."""
    if engine.is_compiled_at_run_time:
        return True
    x, _, y = engine.task.counts
    with suppress(DeviceError):  # The caller will meet it again, and report it.
        return engine.workspace_bytes >= max(min(x, y) * engine.task.dtype.size, _SMALL_COPY_BYTES)
    return False


def _is_ranked_for_tensor_cores(engine: EngineConfig) -> bool:
    """Among cuDNN's last resorts, those with tensor cores take seconds to compile."""
    return engine.uses_tensor_cores and engine.rank[0] is not HeurMode.FALLBACK


def _split(task: Task, images: int) -> Iterator[tuple[Task, Operands]]:
    x_bytes, y_bytes = _bytes_per_image(task)
    for first in range(0, task.shape.images, images):
        shape = replace(task.shape, images=min(images, task.shape.images - first))
        # Every part has its share in the weight gradient, so only the first may overwrite it.
        accumulate = task.accumulate or (task.kind is Pass.WEIGHT_GRAD and first > 0)
        part = task._replace(shape=shape, accumulate=accumulate)
        yield part, Operands(first * x_bytes, 0, first * y_bytes)


def _batch_sizes(task: Task) -> Iterator[int]:
    """The whole batch and then about half of the last, always so that every part is aligned."""
    sizes = _bytes_per_image(task)
    unit = next(n for n in (1, 2, 4, 8) if not any(n * size % ALIGNMENT for size in sizes))
    images = task.shape.images
    yield images
    while images > unit:
        yield (images := ceil_div(images, 2 * unit) * unit)


def _bytes_per_image(task: Task) -> tuple[int, int]:
    x, _, y = (count * task.dtype.size // task.shape.images for count in task.counts)
    return x, y
