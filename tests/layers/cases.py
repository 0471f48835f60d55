"""What the gradient harness runs. Each test module of a layer family lists its own `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import caffe_facade as caffe
from tests.support import inputs, layer, make_net


def normal(random, shape):
    return random.standard_normal(shape)


def apart(random, shape):
    """Values that a small step cannot reorder, or carry across zero."""
    count = int(np.prod(shape))
    return (random.permutation(count).reshape(shape) - count // 2 + 0.5) * 0.1


def positive(random, shape):
    return random.uniform(0.5, 2, shape)


def classes(count):
    return lambda random, shape: random.integers(count, size=shape)


@dataclass(frozen=True)
class Bottom:
    shape: tuple
    draw: Callable = normal
    differentiable: bool = True


def labels(shape, count):
    return Bottom(shape, classes(count), differentiable=False)


@dataclass(frozen=True)
class Case:
    """One layer. The harness checks the gradient of its first `scored` tops, or of all."""

    type: str
    bottoms: list  # Each a Bottom, or just a shape.
    options: str = ""
    tops: int = 1
    scored: int | None = None
    in_place: bool = False
    phase: int = caffe.TRAIN
    draw_params: Callable | None = normal  # None keeps the layer's own first values.
    fixed_params: set = field(default_factory=set)  # Those that have no gradient.
    accumulates: bool = True  # Whether a backward pass adds to the parameters' diffs.
    name: str = ""

    def __str__(self):
        return "-".join(filter(None, [self.type, self.name, "in-place" * self.in_place]))

    @property
    def named_bottoms(self):
        bottoms = (b if isinstance(b, Bottom) else Bottom(b) for b in self.bottoms)
        return {f"x{index}": bottom for index, bottom in enumerate(bottoms)}

    @property
    def top_names(self):
        return ["x0" if self.in_place and not index else f"y{index}" for index in range(self.tops)]

    @property
    def text(self):
        bottoms = self.named_bottoms
        text = inputs(**{name: bottom.shape for name, bottom in bottoms.items()}) if bottoms else ""
        text += layer(
            self.type, " ".join(bottoms), " ".join(self.top_names), self.options, "subject"
        )
        return f"force_backward: true {text}"

    def build(self, random):
        """The net with random parameters, and values for its inputs."""
        net, bottoms = make_net(self.text, self.phase), self.named_bottoms
        for blob in net.params.get("subject", []) if self.draw_params else []:
            blob.data[...] = self.draw_params(random, blob.shape)
        return net, {
            name: np.array(b.draw(random, b.shape), np.float32) for name, b in bottoms.items()
        }


def both_ways(*arguments, **options):
    """A case with a top of its own, and the same in place."""
    return [Case(*arguments, **options, in_place=in_place) for in_place in (False, True)]


def forward(kind, options="", tops="y", phase=caffe.TRAIN, **arrays):
    """Run one layer on the arrays, and return its top or tops."""
    arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
    text = inputs(**{name: array.shape for name, array in arrays.items()})
    net = make_net(text + layer(kind, " ".join(arrays), tops, options), phase)
    outputs = net.forward(**arrays, blobs=tops.split())
    return [outputs[top] for top in tops.split()] if " " in tops else outputs[tops]


def run_both_passes(net, tops, weights, **arrays):
    """The tops, and the inputs' diffs when the tops' are `weights`."""
    outputs = net.forward(**arrays, blobs=tops)
    values = [outputs[top].copy() for top in tops]
    for top, weight in zip(tops, weights, strict=True):
        net.blobs[top].diff[...] = weight
    net.backward()
    return values, [net.blobs[name].diff for name in arrays]


def gradients(kind, options, dy, **arrays):
    """Run one layer forward and backward, and return the diff of each array."""
    text = inputs(**{name: np.shape(array) for name, array in arrays.items()})
    net = make_net("force_backward: true " + text + layer(kind, " ".join(arrays), "y", options))
    return run_both_passes(net, ["y"], [dy], **arrays)[1]
