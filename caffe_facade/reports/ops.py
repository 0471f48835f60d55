"""A table of the ops that a net's forward and backward passes come to, once they are fused."""

from itertools import chain
from statistics import median

from caffe_facade.engine.profile import OpTimer, bytes_of, describe, flops_of, layer_names
from caffe_facade.formats.names import printable
from caffe_facade.net.executor import Executor
from caffe_facade.reports.tables import scaled, table

_HEADINGS = ("Layers", "Op", "ms", "Share", "FLOPs", "Bytes", "GFLOP/s", "GB/s")
_MAX_WIDTH = 48


def time_ops(net: Executor, iterations: int) -> str:
    """The passes are those of `train`: one segment where they can be, with memory reused."""
    net.reuse_memory([net.graph.blobs[name] for name in net.graph.outputs], for_training=True)
    timer = net.plans.op_timer = OpTimer()
    sets_grads = net.may_set_grads
    for iteration in range(1 + iterations):
        passes = net.forward_steps(), net.backward_steps(sets_grads=sets_grads)
        net.run(chain([net.clear_step(sets_grads)], *passes))
        net.graph.faults.check()
        if iteration == 0:  # It has loaded the kernels, and touched the memory.
            timer.seconds.clear()
    measured = [
        (layer_names(op), describe(op), median(times), flops_of(op), bytes_of(op))
        for op, times in timer.seconds.items()
        if op.uses
    ]
    seconds = sum(row[2] for row in measured)
    flops, size = sum(row[3] for row in measured), sum(row[4] for row in measured)
    rows = [_cells(*row, seconds) for row in measured]
    total = _cells("Total", f"{len(rows)} ops", seconds, flops, size, seconds)
    return "\n".join(table(_HEADINGS, rows, total, text_columns=2))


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
