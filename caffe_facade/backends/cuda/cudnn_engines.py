"""Describes a pass of a convolution to cuDNN, which ranks its engines for it and plans them."""

import functools
import threading
from collections.abc import Callable, Iterator
from math import prod

from caffe_facade.backends.cuda import cudnn
from caffe_facade.backends.cuda.cudnn import Descriptor, Handle, HeurMode, Kind, NumericalNote
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.passes import Operands, Pass, Task
from caffe_facade.backends.cuda.streams import Step
from caffe_facade.errors import DeviceError
from caffe_facade.ops.array import DType
from caffe_facade.ops.geometry import Shape
from caffe_facade.util.fork_safety import cached_property

ALIGNMENT = 16  # In bytes. cuDNN is told that every operand starts on such a boundary.
_UNIQUE_IDS, _BIAS_ID = Operands(1, 2, 3), 4
# Each pass's operation, and what that calls the three operands.
_OPERATIONS = {
    Pass.FORWARD: (Kind.OPERATION_CONVOLUTION_FORWARD, ("x", "w", "y")),
    Pass.INPUT_GRAD: (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, ("dx", "w", "dy")),
    Pass.WEIGHT_GRAD: (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, ("x", "dw", "dy")),
}
_finalizing_heuristic = threading.Lock()  # NVIDIA's own front end locks this, for mode B.
_MAX_NOTES = 32
_MAX_RANKINGS = 512  # GoogLeNet's training has about 150 different passes.


class EngineConfig:
    """One of cuDNN's implementations, with its settings (cuDNN's "engine config"), for one task."""

    def __init__(self, task: Task, rank: tuple[HeurMode, int], config: Descriptor) -> None:
        """With the task, `rank` identifies it among all that a process gets for a card."""
        self.task, self.rank, self._config = task, rank, config
        (engine,) = config.descriptors("engine", Kind.ENGINE)
        self.number: int = engine.values("global_index")[0]
        self.notes: set[int] = set(engine.values("numerical_note", _MAX_NOTES))
        behaviour = engine.values("behavior_note", _MAX_NOTES)
        self.is_compiled_at_run_time = cudnn.BEHAVIOR_NOTE_RUNTIME_COMPILATION in behaviour

    @property
    def uses_tensor_cores(self) -> bool:
        return NumericalNote.TENSOR_CORE in self.notes

    @cached_property
    def plan(self) -> Descriptor:
        """Raises `DeviceError` if the engine turns out not to support the task."""
        return Descriptor(Kind.EXECUTION_PLAN, engine_config=self._config)

    @cached_property
    def workspace_bytes(self) -> int:
        return int(self.plan.values("workspace_size")[0])

    def bind(self, handle: Handle, addresses: Operands, bias: int, workspace: int) -> Step:
        count = len(addresses) + self.task.adds_bias
        ids, pointers = (*_UNIQUE_IDS, _BIAS_ID)[:count], (*addresses, bias)[:count]
        pack = Descriptor(
            Kind.VARIANT_PACK, unique_ids=ids, data_pointers=pointers, workspace=workspace
        )
        step = functools.partial(handle.execute, self.plan, pack)
        # A plan may own its kernels, so it is kept until queued work is done with them.
        handle.context.release_with(step, [self.plan, pack].clear)
        return step


class Ranking:
    """A task's engines, best first. A heuristic is only asked once those before it are used up."""

    def __init__(self, device: Handle | Descriptor, task: Task) -> None:
        """`device` is a GPU's handle, or a `cudnn.described_device`."""
        self._task = task
        self._engines: dict[HeurMode, list[EngineConfig]] = {}
        self.refusals: list[str] = []  # Of the heuristics that would not answer.
        operations = _operations(task)
        if isinstance(device, Handle):
            graph = Descriptor(Kind.OPERATIONGRAPH, handle=device, ops=operations)
            self._heuristic_attributes = {"operation_graph": graph}
        else:
            graph = Descriptor(Kind.OPERATIONGRAPH, ops=operations)
            self._heuristic_attributes = {"operation_graph": graph, "deviceprop": device}

    def __iter__(self) -> Iterator[EngineConfig]:
        for mode in HeurMode:
            if mode not in self._engines:
                try:
                    self._engines[mode] = self._ask(mode)
                except OutOfMemory:
                    raise
                except DeviceError as error:
                    self._engines[mode] = []
                    self.refusals.append(str(error))
            yield from self._engines[mode]

    def _ask(self, mode: HeurMode) -> list[EngineConfig]:
        with _finalizing_heuristic:
            heuristic = Descriptor(Kind.ENGINEHEUR, mode=mode, **self._heuristic_attributes)
        count = heuristic.count("results")
        configs = heuristic.descriptors("results", Kind.ENGINECFG, count) if count else []
        return [EngineConfig(self._task, (mode, n), config) for n, config in enumerate(configs)]


RankingLookup = Callable[[Task], Ranking]


def ranking_lookup(device: Handle | Descriptor) -> RankingLookup:
    """Keeps the latest ones. They are for one thread at a time, as cuDNN's plans are."""
    lookup = functools.lru_cache(_MAX_RANKINGS)(functools.partial(Ranking, device))
    if not isinstance(device, Handle):
        return lookup
    owner = functools.partial(lookup)
    device.context.release_with(owner, lookup.cache_clear)  # Plans end in their own context.
    return owner


def _operations(task: Task) -> list[Descriptor]:
    shape, (kind, names) = task.shape, _OPERATIONS[task.kind]
    one = (1,) * (2 - len(shape.kernel))  # cuDNN wants two spatial axes at least.
    pad = (0,) * len(one) + shape.pad
    convolution = Descriptor(
        Kind.CONVOLUTION,
        comp_type=cudnn.DATA_FLOAT,
        conv_mode=cudnn.CROSS_CORRELATION,
        spatial_dims=len(pad),
        dilations=one + shape.dilation,
        filter_strides=one + shape.stride,
        pre_paddings=pad,
        post_paddings=pad,
    )
    sizes = (  # cuDNN finds the number of groups from the channels.
        (shape.images, shape.in_channels, *one, *shape.in_size),
        (shape.out_channels, shape.group_inputs, *one, *shape.kernel),
        (shape.images, shape.out_channels, *one, *shape.out_size),
    )
    tensors = dict(
        zip(names, map(functools.partial(_tensor, task), _UNIQUE_IDS, sizes), strict=True)
    )
    # Each further operation reads the last one's result, which is never stored.
    results = [tensors[names[2]]]
    for number in range(task.adds_bias + task.rectifies):
        results.insert(0, _tensor(task, _BIAS_ID + 1 + number, sizes[2], is_virtual=True))
    tensors[names[2]] = results[0]
    operations = [
        Descriptor(kind, alpha=1.0, beta=float(task.accumulate), conv_desc=convolution, **tensors)
    ]
    if task.adds_bias:
        bias = _tensor(task, _BIAS_ID, (1, shape.out_channels, *(1,) * len(pad)))
        operations.append(_pointwise(cudnn.POINTWISE_ADD, *results[:2], bdesc=bias))
    if task.rectifies:
        operations.append(_pointwise(cudnn.POINTWISE_RELU_FWD, *results[1:]))
    return operations


def _pointwise(mode: int, x: Descriptor, y: Descriptor, **others: Descriptor) -> Descriptor:
    settings = Descriptor(
        Kind.POINTWISE, mode=mode, math_prec=cudnn.DATA_FLOAT, nan_propagation=cudnn.PROPAGATE_NAN
    )
    return Descriptor(Kind.OPERATION_POINTWISE, pw_descriptor=settings, xdesc=x, ydesc=y, **others)


def _tensor(task: Task, unique_id: int, sizes: Shape, is_virtual: bool = False) -> Descriptor:
    strides = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if task.channels_last:
        strides[1:] = 1, *(stride * sizes[1] for stride in strides[2:])
    is_narrow = task.dtype is DType.BFLOAT16 and not is_virtual
    return Descriptor(
        Kind.TENSOR,
        unique_id=unique_id,
        data_type=cudnn.DATA_BFLOAT16 if is_narrow else cudnn.DATA_FLOAT,
        byte_alignment=ALIGNMENT,
        dimensions=sizes,
        strides=strides,
        is_virtual=is_virtual,
    )
