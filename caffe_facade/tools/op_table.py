"""A table of the ops that a net's forward and backward passes come to, once they are fused."""

from collections import Counter, defaultdict
from functools import cache
from itertools import chain
from statistics import median, median_low

from caffe_facade.engine.profile import OpTimer, bytes_of, describe, flops_of, layer_names
from caffe_facade.formats.names import printable
from caffe_facade.net.executor import Executor
from caffe_facade.tools.tables import scaled, table

_HEADINGS = ("Layers", "Op", "ms", "Share", "FLOPs", "Bytes", "GFLOP/s", "GB/s")
_MAX_WIDTH = 48


def time_ops(net: Executor, iterations: int) -> str:
    """The passes are those of `train`: one segment where they can be, with memory reused."""
    net.reuse_memory([net.graph.blobs[name] for name in net.graph.outputs], for_training=True)
    timer = net.plans.op_timer = OpTimer()
    sets_grads = net.may_set_grads
    # A Python layer may change shapes, and so the ops. A row is the Nth op of its kind in a pass.
    samples: dict[tuple[str, str, int], list[tuple[float, int, int]]] = defaultdict(list)
    costs = cache(lambda op: (flops_of(op), bytes_of(op)))
    for iteration in range(1 + iterations):
        passes = net.forward_steps(), net.backward_steps(sets_grads=sets_grads)
        net.run(chain([net.clear_step(sets_grads)], *passes))
        net.graph.faults.check()
        seen = Counter[tuple[str, str]]()
        for op, seconds in timer.take_runs():
            if iteration and op.uses:  # The first has loaded the kernels, and touched the memory.
                seen[name := (layer_names(op), describe(op))] += 1
                samples[*name, seen[name]].append((seconds, *costs(op)))
    measured = [(layers, op, *_medians(runs)) for (layers, op, _), runs in samples.items()]
    seconds = sum(row[2] for row in measured)
    flops, size = sum(row[3] for row in measured), sum(row[4] for row in measured)
    rows = [_cells(*row, seconds) for row in measured]
    total = _cells("Total", f"{len(rows)} ops", seconds, flops, size, seconds)
    return "\n".join(table(_HEADINGS, rows, total, text_columns=2))


def _medians(runs: list[tuple[float, int, int]]) -> tuple[float, int, int]:
    seconds, flops, sizes = zip(*runs, strict=True)
    return median(seconds), median_low(flops), median_low(sizes)


def _cells(layers: str, op: str, seconds: float, flops: int, size: int, whole: float) -> list[str]:
    giga = 1e9 * seconds or 1
    return [
        *(_shortened(printable(text)) for text in (layers, op)),
        f"{1000 * seconds:.3f}",
        f"{seconds / (whole or 1):.1%}",
        scaled(flops, 1000, " KMGTP") if flops else "",
        scaled(size, 1000, " KMGTP"),
        f"{flops / giga:.1f}" if flops else "",
        f"{size / giga:.1f}",
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_WIDTH else f"{text[: _MAX_WIDTH - 3]}..."
