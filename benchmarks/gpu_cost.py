"""Counts what a training step in TF32 asks of a GPU, for each net at its GPU batch. Nothing runs.

Needs the [cudnn] extra, but no GPU: the step is recorded by the CUDA back end as usual, and the
real cuDNN chooses its engines for a card that is only described to it. These are not times.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any
from unittest import mock

import train_ours
from nets import BATCHES, training_net

from caffe_facade import CaffeError, runtime
from caffe_facade.backends.cuda import convolution, cudnn
from caffe_facade.backends.cuda.cudnn_choice import Chooser
from caffe_facade.backends.cuda.cudnn_engines import ranking_lookup
from caffe_facade.backends.cuda.ops import CudaOps
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Task
from caffe_facade.ops.formula import Formula
from caffe_facade.ops.geometry import Lrn
from caffe_facade.ops.loops import plan_loop
from caffe_facade.ops.protocol import FLOAT_BYTES, Array, HostArray, Operand, Resolver, Row

H100 = Path(__file__).parents[1] / "tests/gpusim/cudnn/h100.json"


@dataclass
class Cost:
    launches: int = 0  # A call of cuBLAS or cuDNN counts as one.
    own_bytes: int = 0  # A kernel counts each element once for reading it, and once for writing.
    layout_bytes: int = 0
    off_tensor_cores: list[str] = field(default_factory=list)

    def add(self, other: "Cost") -> None:
        self.launches += other.launches
        self.own_bytes += other.own_bytes
        self.layout_bytes += other.layout_bytes
        self.off_tensor_cores += other.off_tensor_cores

    def figures(self) -> dict[str, float]:
        return {
            "launches": self.launches,
            "own_gb": round(self.own_bytes / 1e9, 3),
            "layout_gb": round(self.layout_bytes / 1e9, 3),
            "off_tensor_cores": len(self.off_tensor_cores),
        }


class CountingBuilder:
    """Stands for `ProgramBuilder`. Running its program adds the cost to the device's total."""

    def __init__(self, device: "CountingDevice") -> None:
        self._device, self.cost = device, Cost()

    def launch(
        self, source: str, name: str, threads: int, *arguments: object, **label: str
    ) -> None:
        self.cost.launches += threads > 0

    def gemm(self, *arguments: object) -> None:
        self.cost.launches += 1

    def table(self, words: Any) -> int:
        return self.workspace(2 * words.size)

    def workspace(self, count: int) -> int:
        return self._device.allocate(count).address

    def finish(self) -> Callable[[], None]:
        return lambda: self._device.total.add(self.cost)


class CountingOps(CudaOps):
    """The back end's own ops, which also note the memory that their kernels go through."""

    def __init__(self, resolve: Resolver, device: "CountingDevice") -> None:
        super().__init__(resolve, builder := CountingBuilder(device))
        self._cost, self._chooser = builder.cost, device.chooser

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        self._count_loop(formula, inputs, out)
        super().map(formula, *inputs, out=out)

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        for row in rows:
            self._count_loop(formula, row.inputs, row.outputs)
        super().map_each(formula, rows)

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        self._count_loop(formula, inputs, out, accumulate)
        super().reduce(formula, *inputs, out=out, accumulate=accumulate)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        self._count(3 * x.size)  # Its workspace is written and read, and `out` is read back.
        super().lrn_grad(lrn, x, y, dy, out=out)

    def _launch(self, file: str, name: str, threads: int, *arguments: Any) -> None:
        self._count(sum(a.size for a in arguments if isinstance(a, Array)))
        super()._launch(file, name, threads, *arguments)

    def _convolve(
        self, task: Task, addresses: Operands, out: Array, epilogue: EpilogueArguments = NO_EPILOGUE
    ) -> None:
        choice = self._chooser.choose(task)
        for engine, _ in choice.calls:
            self._cost.launches += 1
            # cuDNN does not say what it copies. An engine that needs another layout keeps the
            # copies in its workspace, so that is taken to be read once and written once.
            copies = min(engine.workspace_bytes, FLOAT_BYTES * sum(engine.task.counts))
            self._cost.layout_bytes += 2 * copies
        if choice.why_off_tensor_cores:
            self._cost.off_tensor_cores.append(f"{task}. {choice.why_off_tensor_cores}")
        self._count(2 * out.size * (epilogue != NO_EPILOGUE))
        convolution.apply_epilogue(self._program, task.shape, addresses.y, epilogue)

    def _count_loop(
        self,
        formula: Formula,
        inputs: Sequence[Operand],
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        loop = plan_loop(self._resolve, formula, inputs, out)
        read, written = set(loop.pattern.inputs) - {None}, set(loop.pattern.outputs)
        for array in [*read, *written, *(written if accumulate else ())]:
            axes = zip(loop.extents, loop.pattern.varies[array], strict=True)
            self._count(prod(extent for extent, varies in axes if varies))

    def _count(self, floats: int) -> None:
        self._cost.own_bytes += floats * FLOAT_BYTES


@dataclass
class UnbackedMemory:
    """An address with nothing behind it, which always reads as zeros."""

    address: int
    starts_as_zeros = True

    def upload(self, values: HostArray | float) -> None:
        pass

    feed = fill = upload

    def download(self, out: HostArray) -> None:
        out.fill(0)


class CountingDevice:
    """Stands for a GPU, and for its engine."""

    is_host = False

    def __init__(self, card: str) -> None:
        rankings = ranking_lookup(cudnn.described_device(card))
        # As on a card with memory to spare, whose engines all pass their trials.
        self.chooser = Chooser(rankings, True, sys.maxsize, check=lambda engine: None)
        self.total, self._next_address = Cost(), 256

    def allocate(self, count: int) -> UnbackedMemory:
        address = self._next_address
        self._next_address += (count * FLOAT_BYTES // 256 + 1) * 256
        return UnbackedMemory(address)

    def new_engine(self) -> "CountingDevice":
        return self

    def record(self, resolve: Resolver) -> CountingOps:
        return CountingOps(resolve, self)

    def synchronize(self) -> None:
        pass


def cost_of_a_step(prototxt: str, card: str) -> Cost:
    device = CountingDevice(card)
    step = train_ours.trainer(prototxt)
    with mock.patch.object(runtime.Mode, "device", device):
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
    options = parser.parse_args()
    if unknown := set(options.nets) - set(BATCHES):
        parser.error(f"there is no net {unknown.pop()}")
    try:
        card = options.card.read_text()
        costs = {
            name: cost_of_a_step(str(training_net(name, BATCHES[name][1])), card)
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
