"""Counts what a training step asks of a GPU, for each net at its GPU batch. Nothing runs.

Needs the [cudnn] extra, but no GPU: the step is recorded by the CUDA back end as usual, and the
real cuDNN chooses its engines for a card that is only described to it. These are not times.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import train_ours
from nets import BATCHES, training_net

from caffe_facade import CaffeError, runtime
from caffe_facade.backends.cuda import convolution, cudnn, cudnn_trial, loops, trials
from caffe_facade.backends.cuda.cudnn_engines import EngineConfig, ranking_lookup
from caffe_facade.backends.cuda.device import preferences_for
from caffe_facade.backends.cuda.ops import CudaOps
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Pass, Task
from caffe_facade.backends.cuda.sweeps import Sweep
from caffe_facade.ops.array import Layout
from caffe_facade.ops.geometry import Convolution, Lrn
from caffe_facade.ops.loops import Loop
from caffe_facade.ops.protocol import FLOAT_BYTES, Array, HostArray, Preferences, Resolver, Stage

H100 = Path(__file__).parents[1] / "tests/gpusim/cudnn/h100.json"


@dataclass
class Cost:
    launches: int = 0  # A call of cuBLAS or cuDNN counts as one.
    own_bytes: int = 0  # A kernel counts each element once for reading it, and once for writing.
    own_layout_bytes: int = 0  # The part of those that only changes a layout.
    cudnn_layout_bytes: int = 0
    off_tensor_cores: list[str] = field(default_factory=list)

    def add(self, other: "Cost") -> None:
        self.launches += other.launches
        self.own_bytes += other.own_bytes
        self.own_layout_bytes += other.own_layout_bytes
        self.cudnn_layout_bytes += other.cudnn_layout_bytes
        self.off_tensor_cores += other.off_tensor_cores

    def figures(self) -> dict[str, float]:
        return {
            "launches": self.launches,
            "own_gb": round(self.own_bytes / 1e9, 3),
            "layout_gb": round((self.own_layout_bytes + self.cudnn_layout_bytes) / 1e9, 3),
            "own_layout_gb": round(self.own_layout_bytes / 1e9, 3),
            "off_tensor_cores": len(self.off_tensor_cores),
        }


class CountingBuilder:
    """Stands for `ProgramBuilder`. Running its program adds the cost to the device's total."""

    def __init__(self, device: "CountingDevice") -> None:
        self.resources, self.cost = device, Cost()

    def launch(
        self, source: str, name: str, threads: int, *arguments: object, **label: str
    ) -> None:
        self.cost.launches += threads > 0

    def gemm(self, *arguments: object, **options: bool) -> None:
        self.cost.launches += 1

    def add_cudnn(self, engine: EngineConfig, addresses: Operands, bias: int) -> None:
        self.cost.launches += 1
        # cuDNN does not say what it copies. An engine that needs another layout keeps the
        # copies in its workspace, so that is taken to be read once and written once.
        copies = min(engine.workspace_bytes, engine.task.dtype.size * sum(engine.task.counts))
        self.cost.cudnn_layout_bytes += 2 * copies
        if not (engine.uses_tensor_cores or engine.task.is_depthwise):
            self.cost.off_tensor_cores.append(str(engine.task))

    def defer(self, record: Callable[["CountingBuilder"], None]) -> None:
        record(self)

    def table(self, words: Any) -> int:
        return self.workspace(2 * words.size)

    def workspace(self, count: int, is_for_copies: bool = False) -> int:
        return self.resources.allocate(count).address

    def finish(self) -> Callable[[], None]:
        return lambda: self.resources.total.add(self.cost)


class CountingOps(CudaOps):
    """The back end's own ops, which also note the memory that their kernels go through."""

    def __init__(self, resolve: Resolver, builder: Any) -> None:
        super().__init__(resolve, builder)
        self._cost: Cost = builder.cost

    def convert(self, copies: Sequence[Stage]) -> None:
        moved = sum(_bytes(*copy.arrays, *copy.outputs * copy.accumulate) for copy in copies)
        self._cost.own_bytes += moved
        self._cost.own_layout_bytes += moved
        super().convert(copies)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        if out.layout is Layout.CAFFE:  # Its workspace is written and read, and `out` is read back.
            self._cost.own_bytes += 3 * _bytes(x)
        super().lrn_grad(lrn, x, y, dy, out=out)

    def _launch_source(self, source: str, name: str, threads: int, *arguments: Any) -> None:
        moved = _bytes(*(a for a in arguments if isinstance(a, Array)))
        self._cost.own_bytes += moved
        self._cost.own_layout_bytes += moved * (name in ("space_to_depth", "depth_to_space"))
        super()._launch_source(source, name, threads, *arguments)


def _bytes(*arrays: Array) -> int:
    return sum(array.size * array.dtype.size for array in arrays)


def _loop_bytes(loop: Loop, accumulate: bool = False) -> int:
    pattern, total = loop.pattern, 0
    read, written = {n for n in pattern.inputs if n is not None}, set(pattern.outputs)
    for array in [*read, *written, *(written if accumulate else ())]:
        axes = zip(loop.extents, pattern.varies[array], strict=True)
        total += prod(extent for extent, varies in axes if varies) * pattern.dtypes[array].size
    return total


def _sweep_bytes(sweep: Sweep, lanes: int) -> int:
    (rows, columns), slots = sweep.stages[0].shape, list(sweep.slots)
    vectors = [slot for slot in slots if not slot.down]  # Taken as both read and written.
    matrices = [slots[n] for n in (*sweep.loaded, *sweep.stored) if slots[n].down]
    return columns * sum(
        n * slot.dtype.size for n, some in [(2, vectors), (rows, matrices)] for slot in some
    )


def _epilogue_bytes(shape: Convolution, y: int, epilogue: EpilogueArguments) -> int:
    return 2 * FLOAT_BYTES * Task(shape, Pass.FORWARD).counts.y * (epilogue != NO_EPILOGUE)


@contextmanager
def counting(device: "CountingDevice") -> Iterator[None]:
    """Has the back end record for `device`, as on a card whose kernels all pass their trials."""

    def counted(owner: object, name: str, size: Callable[..., int]) -> Any:
        launch = getattr(owner, name)

        def count_and_launch(*arguments: Any) -> None:
            (builder,) = (a for a in arguments if isinstance(a, CountingBuilder))
            builder.cost.own_bytes += size(*(a for a in arguments if a is not builder))
            launch(*arguments)

        return mock.patch.object(owner, name, count_and_launch)

    with (
        mock.patch.object(runtime.Mode, "device", device),
        mock.patch.object(trials, "agree", return_value=True),
        mock.patch.object(cudnn_trial, "check"),
        counted(loops, "launch_map", _loop_bytes),
        counted(loops, "launch_reduce", _loop_bytes),
        counted(loops, "launch_map_each", lambda each, _: sum(map(_loop_bytes, each))),
        counted(Sweep, "launch", _sweep_bytes),
        counted(convolution, "apply_epilogue", _epilogue_bytes),
    ):
        yield


@dataclass
class UnbackedMemory:
    """An address with nothing behind it, which always reads as zeros."""

    address: int
    starts_as_zeros = True

    def upload(self, values: HostArray | float) -> None:
        pass

    feed = stage = fill = upload

    def download(self, out: HostArray) -> None:
        out.fill(0)


class CountingDevice:
    """Stands for a GPU with memory to spare, for its engine, and for that engine's resources."""

    is_host = False

    def __init__(self, card: str) -> None:
        rankings = ranking_lookup(cudnn.described_device(card))
        self.libraries = SimpleNamespace(dnn=None, dnn_rankings=rankings, why_no_dnn="")
        self.context = SimpleNamespace(has_tf32=True)
        self.dnn_workspace = SimpleNamespace(limit_bytes=lambda: sys.maxsize)
        self.total, self._next_address = Cost(), 256

    def preferences(self) -> Preferences:
        return preferences_for(has_tf32=True, has_cudnn=True)

    def allocate(self, count: int) -> UnbackedMemory:
        address = self._next_address
        self._next_address += (count * FLOAT_BYTES // 256 + 1) * 256
        return UnbackedMemory(address)

    def new_engine(self) -> "CountingDevice":
        return self

    def record(self, resolve: Resolver) -> CountingOps:
        return CountingOps(resolve, CountingBuilder(self))

    def synchronize(self) -> None:
        pass


def cost_of_a_step(prototxt: str, card: str, precision: str = "tf32") -> Cost:
    device = CountingDevice(card)
    step = train_ours.trainer(prototxt)
    runtime.set_precision(precision)
    with counting(device):
        step(2)  # The first steps also set things up.
        device.total = Cost()
        step(1)
    return device.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(BATCHES), help=" ".join(BATCHES))
    parser.add_argument("--json", action="store_true", help="print the counts by net, as JSON")
    parser.add_argument(
        "--card", type=Path, default=H100, help="cuDNN's JSON about a card; default: an H100"
    )
    parser.add_argument("--precision", choices=["tf32", "bf16"], default="tf32")
    options = parser.parse_args()
    if unknown := set(options.nets) - set(BATCHES):
        parser.error(f"there is no net {unknown.pop()}")
    try:
        card = options.card.read_text()
        costs = {
            name: cost_of_a_step(str(training_net(name, BATCHES[name][1])), card, options.precision)
            for name in options.nets
        }
    except (CaffeError, OSError) as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps({name: cost.figures() for name, cost in costs.items()}, indent=2))
    else:
        print("| Net | Batch | Launches | Own kernels, GB | Layout copies, GB | Off tensor cores |")
        print("| --- |" + " ---: |" * 5)
        row = "| {} | {} | {launches} | {own_gb:.2f} | {layout_gb:.2f} | {off_tensor_cores} |"
        for name, cost in costs.items():
            print(row.format(name, BATCHES[name][1], **cost.figures()))
    for name, cost in costs.items():
        for line in cost.off_tensor_cores:
            print(f"{name} misses the tensor cores in the {line}", file=sys.stderr)


if __name__ == "__main__":
    main()
