"""Time and memory of training a residual net at ten times the batch, and at ten times the layers.

Set-up is building the solver and taking its first step. Memory is what that adds to the peak of a
process that has already trained a tiny net.
"""

import argparse
from contextlib import ExitStack

from nets import with_loss
from recipe import CLASSES
from turns import Contender, seconds_a_step

from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter

CHANNELS, SIDE, FACTOR = 32, 16, 10


def residual_net(batch: int, blocks: int) -> NetParameter:
    layers = []

    def add(kind: str, bottoms: list[str], top: str, **options: object) -> str:
        name = f"{kind}{len(layers)}"
        layers.append(LayerParameter(name=name, type=kind, bottom=bottoms, top=[top], **options))
        return top

    def convolve(bottom: str, top: str) -> str:
        options = {"num_output": CHANNELS, "kernel_size": [3], "pad": [1], "bias_term": False}
        add("Convolution", [bottom], top, convolution_param=options)
        add("BatchNorm", [top], top)
        add("Scale", [top], top, scale_param={"bias_term": True})
        return add("ReLU", [top], top)

    trunk = convolve("data", "stem")
    for block in range(blocks):
        trunk = add("Eltwise", [trunk, convolve(trunk, f"branch{block}")], f"sum{block}")
    add("Pooling", [trunk], "mean", pooling_param={"pool": "AVE", "global_pooling": True})
    add("InnerProduct", ["mean"], "scores", inner_product_param={"num_output": CLASSES})
    return with_loss([batch, 3, SIDE, SIDE], layers)


def set_up(contender: Contender, net: NetParameter) -> tuple[float, float]:
    """Its seconds and MiB."""
    contender.load(str(residual_net(2, 2)))
    contender.step()
    before = contender.peak_mib
    return contender.load(str(net)) + contender.step(), contender.peak_mib - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--blocks", type=int, default=20, help="of five layers each")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    batch, blocks = options.batch, options.blocks
    sizes = [(batch, blocks), (FACTOR * batch, blocks), (batch, FACTOR * blocks)]
    nets = [residual_net(*size) for size in sizes]
    with Contender("train_ours") as rehearsal:  # Leaves nothing to compile.
        for net in nets:
            set_up(rehearsal, net)
    with ExitStack() as stack:
        field = [stack.enter_context(Contender("train_ours")) for _ in nets]
        costs = [set_up(contender, net) for contender, net in zip(field, nets, strict=True)]
        steps = seconds_a_step(field, options.rounds)
    rows = [
        (seconds * 1e3, step * 1e3, mib) for (seconds, mib), step in zip(costs, steps, strict=True)
    ]
    print("| Batch | Layers | Set-up, ms | Step, ms | Memory, MiB |\n|" + " ---: |" * 5)
    for size, net, row in zip(sizes, nets, rows, strict=True):
        cells = [
            f"{value:.0f}" + (f" ({value / base:.1f}x)" if base and row is not rows[0] else "")
            for value, base in zip(row, rows[0], strict=True)
        ]
        print(f"| {size[0]} | {len(net.layer)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
