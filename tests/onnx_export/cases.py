"""For each type, a function that draws a layer's options and its inputs' shapes.

A shape has N where the batch goes, and T for a sequence's steps.
"""

from dataclasses import dataclass, field

import numpy as np

from tests.support import layer

N, T = "N", "T"
CASES = {}


@dataclass
class Case:
    shapes: dict
    options: str = ""
    tops: str = "y"
    values: dict = field(default_factory=dict)  # Of (random, shape, batch), if not any will do.
    text: str = ""  # In place of one layer that takes all the inputs.
    repeats: int = 1


class Dice:
    def __init__(self, random):
        self.random = random

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def real(self, low, high):
        return round(float(self.random.uniform(low, high)), 3)

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def bool(self):
        return self.pick(False, True)

    def shape(self, least=1, most=4):
        return [N, *self.ints(self.int(least, most) - 1, 1, 4)]

    def images(self, least=1, most=9):
        return [N, self.int(1, 4), *self.ints(2, least, most)]

    def axis(self, shape, least=0):
        """From either end."""
        return self.int(least, len(shape) - 1) - self.pick(0, len(shape))


def case(*types):
    def register(draw):
        CASES.update(dict.fromkeys(types, draw))
        return draw

    return register


def block(name, **fields):
    return f"{name}_param {{ {' '.join(f'{k}: {v}' for k, v in fields.items())} }}"


def positive(random, shape, batch):
    return random.uniform(0.1, 2, shape)


def wide(random, shape, batch):
    return random.normal(size=shape) * random.choice([1, 1, 5, 60], shape)


def with_ties(random, shape, batch):
    return random.integers(-2, 3, shape)


@case("AbsVal", "BNLL", "Sigmoid", "TanH")
def plain(d, kind):
    return Case({"x": d.shape()}, values={"x": wide})


@case("ReLU", "ELU", "Swish", "Clip", "Threshold", "Dropout", "ReLU6")
def activation(d, kind):
    options = {
        "ReLU": {"negative_slope": d.pick(0, d.real(-1, 1))},
        "ELU": {"alpha": d.real(-1, 2)},
        "Swish": {"beta": d.pick(1, d.real(-2, 2))},
        "Clip": {"min": d.real(-1, 0.5), "max": d.real(-0.5, 1)},
        "Threshold": {"threshold": d.real(-1, 1)},
        "Dropout": {"dropout_ratio": d.real(0, 0.9), "scale_train": d.bool()},
        "ReLU6": {"negative_slope": d.pick(0, d.real(-1, 1))},
    }
    return Case({"x": d.shape()}, block(kind.lower(), **options[kind]), values={"x": wide})


@case("Power", "Exp", "Log")
def curve(d, kind):
    options = {"scale": d.pick(0, 1, d.real(0.1, 2)), "shift": d.real(0.1, 1)}
    if kind == "Power":
        options["power"] = d.pick(0, 1, 2, d.real(-2, 3))
    else:
        options["base"] = d.pick(-1, 0.5, 10)
    return Case({"x": d.shape()}, block(kind.lower(), **options), values={"x": positive})


@case("Softmax")
def softmax(d, kind):
    shape = d.shape()
    return Case({"x": shape}, block("softmax", axis=d.axis(shape)))


@case("Eltwise")
def eltwise(d, kind):
    shape, count, operation = d.shape(), d.int(2, 4), d.pick("SUM", "SUM", "PROD", "MAX")
    coeff = [d.pick(1, -1, 0.3) for _ in range(count * (operation == "SUM" and d.bool()))]
    options = block("eltwise", operation=operation, coeff=coeff)
    return Case(dict.fromkeys("abcd"[:count], shape), options)


@case("Reduction")
def reduction(d, kind):
    shape, operation = d.shape(), d.pick("SUM", "ASUM", "SUMSQ", "MEAN")
    options = block("reduction", operation=operation, axis=d.axis(shape), coeff=d.pick(1, -0.5))
    return Case({"x": shape}, options, repeats=2)


@case("Bias", "Scale")
def affine(d, kind):
    shape, is_learned = d.shape(2), d.bool()
    options = {"bias_term": d.bool()} if kind == "Scale" else {}
    axis = d.axis(shape, least=is_learned or options.get("bias_term", 0))
    count = d.int(0, len(shape) - axis % len(shape))
    shapes = {"x": shape} if is_learned else {"x": shape, "s": shape[axis:][:count]}
    options = block(kind.lower(), axis=axis, num_axes=d.pick(count, count, -1), **options)
    return Case(shapes, options, repeats=2)


@case("PReLU")
def prelu(d, kind):
    return Case({"x": d.shape(2)}, block("prelu", channel_shared=d.bool()))


@case("InnerProduct")
def inner_product(d, kind):
    shape = d.shape(2)
    options = {"axis": d.axis(shape, 1), "transpose": d.bool(), "bias_term": d.bool()}
    return Case({"x": shape}, block("inner_product", num_output=d.int(1, 5), **options), repeats=2)


@case("Convolution", "Deconvolution", "Im2col", "ConvolutionDepthwise", "DepthwiseConvolution")
def convolution(d, kind):
    rank, group = d.pick(0, 1, 2, 2, 2, 3), d.int(1, 2)
    kernel, stride, dilation = d.ints(rank, 1, 3), d.ints(rank, 1, 3), d.ints(rank, 1, 2)
    pad = d.ints(rank, 0, 2)
    axes = zip(kernel, stride, dilation, pad, strict=True)
    if kind == "Deconvolution":
        size = [2 * p + d.int(1, 3) for p in pad]
    else:  # From the least size, at which the kernel overhangs the input.
        size = [max(1, (k - 1) * g + 2 - s - 2 * p) + d.pick(0, 1, 4) for k, s, g, p in axes]
    shape = [N, *d.ints(d.pick(0, 0, 1), 1, 2), group * d.int(1, 2), *size]
    options = {"kernel_size": kernel or 1, "stride": stride, "dilation": dilation, "pad": pad}
    options |= {"axis": len(shape) - rank - 1, "group": group, "num_output": group * d.int(1, 3)}
    names = "x" if kind == "Im2col" else d.pick("x", "x", "ab")
    options = block("convolution", bias_term=d.bool(), **options)
    return Case(dict.fromkeys(names, shape), options, " ".join(names.upper()), repeats=3)


@case("Pooling")
def pooling(d, kind):
    method, options = d.pick("MAX", "MAX", "AVE", "AVE", "STOCHASTIC"), {}
    shape, is_padded = d.images(), method != "STOCHASTIC" and d.bool()
    for side, size in zip("hw", shape[2:], strict=True):
        kernel = d.int(1, min(size + is_padded, 5))
        pad = d.int(kernel > size, kernel - 1) * is_padded
        options |= {f"kernel_{side}": kernel, f"stride_{side}": d.int(1, 4), f"pad_{side}": pad}
    options |= d.pick({}, {}, {}, {}, {"round_mode": "FLOOR"}, {"ceil_mode": False})
    options = block("pooling", pool=method, **d.pick(*[options] * 9, {"global_pooling": True}))
    tops = "y mask" if method == "MAX" and d.bool() else "y"
    values = {"x": positive if method == "STOCHASTIC" else with_ties}
    return Case({"x": shape}, options, tops, values, repeats=12)


@case("SPP")
def pyramid(d, kind):
    options = block("spp", pyramid_height=d.int(1, 3), pool=d.pick("MAX", "AVE", "STOCHASTIC"))
    return Case({"x": d.images(7, 13)}, options, values={"x": positive})


@case("BatchNorm")
def batch_norm(d, kind):
    options = block("batch_norm", use_global_stats=d.bool(), eps=d.real(0.01, 0.1))
    nvidias = block("batch_norm", scale_bias=True, eps=0.02) + d.pick("", " phase: TRAIN")
    shape, options = d.pick(*[(d.shape(1, 5), options)] * 2, (d.shape(2), nvidias))
    return Case({"x": shape}, options, repeats=3)


@case("MVN")
def mvn(d, kind):
    options = block("mvn", across_channels=d.bool(), normalize_variance=d.bool(), eps=0.1)
    return Case({"x": d.shape()}, options, repeats=2)


@case("LRN")
def lrn(d, kind):
    options = {"local_size": d.pick(1, 3, 5), "alpha": d.pick(0.8, 3, -0.01), "k": d.real(1, 2)}
    region = d.pick("ACROSS_CHANNELS", "ACROSS_CHANNELS", "WITHIN_CHANNEL")
    options = block("lrn", norm_region=region, beta=d.pick(0.75, 0.4), **options)
    return Case({"x": d.images()}, options, repeats=2)


@case("Input", "Split", "Silence")
def wiring(d, kind):
    text = layer("Split", "x", "a b c") + layer("Silence", "b", "") + layer("TanH", "c", "y")
    return Case({"x": d.shape()}, text=text)


@case("Parameter", "DummyData")
def constant(d, kind):
    shape = d.shape(2)
    size = f"{{ dim: {shape[1:]} }}"
    options = block("dummy_data", shape=size, data_filler=f"{{ value: {d.real(1, 2)} }}")
    source = layer(kind, "", "c", block("parameter", shape=size) + options)
    return Case({"x": shape}, text=source + layer("Scale", "x c", "y"))


@case("Flatten")
def flatten(d, kind):
    shape = d.shape(1, 5)
    axis = d.axis(shape)
    options = block("flatten", axis=axis, end_axis=d.axis(shape, axis % len(shape)))
    return Case({"x": shape}, options, repeats=2)


@case("Reshape")
def reshape(d, kind):
    shape = d.shape(1, 5)
    start = d.int(0, len(shape))
    count = d.int(0, len(shape) - start)
    dims = d.pick([-1], [1, -1], [-1, 1], *[[0, -1], [0] * count] * bool(count))
    axis = d.pick(start, start - len(shape) - 1)
    options = block("reshape", shape=f"{{ dim: {dims} }}", axis=axis, num_axes=count)
    return Case({"x": shape}, options, repeats=3)


@case("Concat")
def concat(d, kind):
    shape = d.shape()
    axis = d.axis(shape)
    shapes = {name: list(shape) for name in "abc"[: d.int(1, 3)]}
    for sizes in shapes.values():
        sizes[axis] = N if sizes[axis] == N else d.int(1, 3)
    return Case(
        shapes, block("concat", **d.pick({"axis": axis}, {"concat_dim": axis % len(shape)}))
    )


@case("Slice")
def slice_(d, kind):
    shape, count = d.shape(2), d.int(1, 3)
    axis = d.axis(shape, 1)
    shape[axis] *= count * 2
    options = d.pick({"axis": axis}, {"slice_dim": axis % len(shape)})
    points = d.pick([], [1, 4][: count - 1])
    return Case({"x": shape}, block("slice", slice_point=points, **options), "a b c"[: 2 * count])


@case("Crop")
def crop(d, kind):
    pattern = d.shape(2)
    axis = d.axis(pattern)
    offsets = [0 if size == N else d.int(0, 2) for size in pattern[axis:]]
    options = block("crop", axis=axis, offset=d.pick(offsets, offsets, offsets[:1], []))
    return Case({"x": [N, *(size + 2 for size in pattern[1:])], "like": pattern}, options)


@case("Tile")
def tile(d, kind):
    shape = d.shape()
    return Case({"x": shape}, block("tile", axis=d.axis(shape), tiles=d.int(1, 3)))


@case("Embed")
def embed(d, kind):
    options = block("embed", input_dim=7, num_output=d.int(1, 4), bias_term=d.bool())
    return Case({"x": d.shape()}, options, values={"x": lambda r, s, _: r.uniform(0, 6.9, s)})


@case("BatchReindex")
def batch_reindex(d, kind):
    values = {"i": lambda random, shape, batch: random.integers(batch, size=shape)}
    return Case({"x": d.shape(), "i": [d.int(1, 6)]}, values=values)


@case("Filter")
def filter_(d, kind):
    shapes = {"a": d.shape(), "b": d.shape(), "keep": [N, *[1] * d.int(0, 3)]}
    return Case(shapes, "", "A B", {"keep": lambda r, shape, _: r.integers(-1, 2, shape) / 2})


@case("ArgMax")
def arg_max(d, kind):
    shape = [N, *d.ints(d.int(1, 3), 3, 5)]
    axis = d.pick({}, {"axis": d.axis(shape, 1)})
    options = block("argmax", top_k=d.int(1, 3), out_max_val=d.bool(), **axis)
    return Case({"x": shape}, options, values={"x": with_ties}, repeats=3)


@case("Triu")
def triu(d, kind):
    return Case({"x": d.shape(2)}, block("triu", diagonal=d.int(-3, 3)))


def continuations(random, shape, batch):
    return random.choice([0, 1, 1, 0.5], shape)


@case("LSTM", "RNN")
def recurrent(d, kind):
    size, is_exposed = d.int(1, 4), d.bool()
    shapes = {"x": [T, *d.shape(2, 3)], "cont": [T, N]} | d.pick({}, {"static": d.shape(2)})
    states = ["h", "c"][: is_exposed * (1 + (kind == "LSTM"))]
    shapes |= dict.fromkeys(states, (1, N, size))
    options = block("recurrent", num_output=size, expose_hidden=is_exposed)
    tops = " ".join(["y", *map(str.upper, states)])
    return Case(shapes, options, tops, {"cont": continuations}, repeats=2)


@case("LSTMUnit")
def lstm_unit(d, kind):
    size = d.int(1, 4)
    shapes = {"before": [1, N, size], "gates": [1, N, 4 * size], "cont": [1, N]}
    return Case(shapes, "", "c h", {"cont": continuations})


def draw_arrays(drawn, random, batch, steps):
    arrays = {}
    for name, sizes in drawn.shapes.items():
        shape = [{N: batch, T: steps}.get(size, size) for size in sizes]
        draw = drawn.values.get(name, lambda random, shape, batch: random.normal(size=shape))
        arrays[name] = np.asarray(draw(random, shape, batch), np.float32)
    return arrays
