"""A step of SGD on each net of models/, here and in PyTorch, with the same weights and batch.

Needs `pip install torch`, and matplotlib for a chart. PyTorch runs eagerly in both memory layouts,
and the faster counts. Memory is the process's peak on the host. On a GPU, both may use TF32.
"""

import argparse
import math
import statistics
import sys
from contextlib import ExitStack
from importlib.metadata import version
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict
from nets import BATCHES, training_net
from turns import Contender, seconds_a_step


class Result(NamedTuple):
    seconds: float
    peak_mib: float


def mean_of(results: tuple[Result, ...]) -> Result:
    return Result(*map(statistics.geometric_mean, zip(*results, strict=True)))


def first_losses(contender: Contender, *arguments: object) -> list[float]:
    contender.load(*arguments)
    losses = []
    for _ in range(2):
        contender.step()
        losses.append(contender.loss)
    return losses


def require_agreement(
    name: str, ours: list[float], theirs: list[float], gpu: bool, bf16: bool = False
) -> None:
    """The first loss checks the forward pass. Its fall checks the gradients and the update."""
    start, fall = (3e-2, 0.8) if bf16 else (5e-3, 0.2) if gpu else (1e-4, 0.02)
    if not (
        math.isclose(ours[0], theirs[0], rel_tol=start)
        and math.isclose(ours[0] - ours[1], theirs[0] - theirs[1], rel_tol=fall, abs_tol=2e-5)
    ):
        sys.exit(f"{name}: the first losses are {ours} here, but {theirs} in PyTorch.")


def compare(name: str, gpu: bool, bf16: bool, rounds: int) -> tuple[Result, Result]:
    net = training_net(name, BATCHES[name][gpu])
    layers = MessageToDict(net, preserving_proto_field_name=True)["layer"]
    with Contender("train_ours") as rehearsal:  # Compiling would count towards the memory.
        rehearsal.load(str(net), gpu, bf16)
        rehearsal.step()
    with ExitStack() as stack:
        modules = "train_ours", "train_pytorch", "train_pytorch"
        field = [stack.enter_context(Contender(module)) for module in modules]
        losses = first_losses(field[0], str(net), gpu, bf16)
        for peer, channels_last in zip(field[1:], (False, True), strict=True):
            theirs = first_losses(peer, layers, gpu, channels_last, bf16)
            require_agreement(name, losses, theirs, gpu, bf16)
        times = seconds_a_step(field, rounds)
    ours, *theirs = (Result(t, c.peak_mib) for t, c in zip(times, field, strict=True))
    return ours, min(theirs)


def draw_chart(speeds: dict[str, float], title: str, path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((6.4, 1 + 0.28 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colors = ["#5b9bd5"] * (len(speeds) - 1) + ["#1f4e79"]
    bars = axes.barh(list(speeds), list(speeds.values()), 0.7, color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.axvline(1, color="#c55a11", linewidth=1.2)
    axes.set_xticks([1], ["PyTorch = 1"], color="#c55a11")
    axes.set_xlim(0, 1.12 * max(1, *speeds.values()))
    axes.set_title(title, loc="left", fontsize=11)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(BATCHES), help=" ".join(BATCHES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--bf16", action="store_true", help="and PyTorch under autocast")
    parser.add_argument("--chart", metavar="FILE", help="draw the speeds, as in speed.svg")
    options = parser.parse_args()
    if unknown := set(options.nets) - set(BATCHES):
        parser.error(f"there is no net {unknown.pop()}")
    peer = f"PyTorch {version('torch').partition('+')[0]}"
    memory = "caffe_facade, MiB | PyTorch, MiB"
    print(f"| Net | Batch | caffe_facade, ms | {peer}, ms | Speed | {memory} |")
    print("| --- |" + " ---: |" * 6)
    rows, speeds = [], {}

    def show(name: str, batch: object, ours: Result, theirs: Result) -> None:
        speeds[name] = theirs.seconds / ours.seconds
        print(
            f"| {name} | {batch} | {ours.seconds * 1e3:.1f} | {theirs.seconds * 1e3:.1f} "
            f"| {speeds[name]:.2f} | {ours.peak_mib:.0f} | {theirs.peak_mib:.0f} |",
            flush=True,
        )

    for name in options.nets:
        rows.append(compare(name, options.gpu, options.bf16, options.rounds))
        show(name, BATCHES[name][options.gpu], *rows[-1])
    show("Geometric mean", "", *map(mean_of, zip(*rows, strict=True)))
    if options.chart:
        place = "a GPU" if options.gpu else "the CPU"
        draw_chart(speeds, f"Training speed on {place}, relative to {peer}", options.chart)


if __name__ == "__main__":
    main()
