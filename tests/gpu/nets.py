"""Small nets with the shapes of large ones, for the paths that depend on how layers are joined."""

import numpy as np

import caffe_facade as caffe
from tests.support import inputs, layer, write

XAVIER = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'


def conv(bottom, top, outputs, kernel=1, more="", kind="Convolution"):
    options = f"num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} {more} {XAVIER}"
    return layer(kind, bottom, top, f"convolution_param {{ {options} }}", top)


def relu(blob, options=""):
    return layer("ReLU", blob, blob, options, f"{blob}/relu")


def normalized(bottom, top, outputs, kernel=1, more=""):
    scale = 'scale_param { bias_term: true filler { type: "uniform" min: 0.5 max: 1.5 } }'
    return (
        conv(bottom, top, outputs, kernel, f"bias_term: false {more}")
        + layer("BatchNorm", top, top, name=f"{top}/norm")
        + layer("Scale", top, top, scale, f"{top}/scale")
    )


def pool(bottom, top, options):
    return layer("Pooling", bottom, top, f"pooling_param {{ {options} }}", top)


def classifier(bottom):
    options = f"inner_product_param {{ num_output: 4 {XAVIER} }}"
    return layer("InnerProduct", bottom, "scores", options) + layer(
        "SoftmaxWithLoss", "scores label", "loss"
    )


def residual_block(bottom, top, shortcut):
    return (
        normalized(bottom, f"{top}a", 8, 3)
        + relu(f"{top}a")
        + normalized(f"{top}a", f"{top}b", 16)
        + layer("Eltwise", f"{shortcut} {top}b", top, name=top)
        + relu(top)
    )


RESIDUAL = (
    normalized("data", "stem", 8, 7, "stride: 2")
    + relu("stem")
    + pool("stem", "pool", "pool: MAX kernel_size: 3 stride: 2")
    + normalized("pool", "projection", 16)
    + residual_block("pool", "one", "projection")
    + residual_block("one", "two", "one")
    + pool("two", "mean", "pool: AVE global_pooling: true")
    + classifier("mean")
)
INCEPTION = (
    conv("data", "stem", 8, 3)
    + relu("stem")
    + layer("LRN", "stem", "lrn", "lrn_param { local_size: 5 alpha: 2 }")
    + conv("lrn", "a", 8)
    + relu("a")
    + conv("lrn", "b", 16, 3, "group: 8")
    + relu("b", "relu_param { negative_slope: 0.25 }")
    + pool("lrn", "c", "pool: MAX kernel_size: 3 pad: 1")
    + layer("Concat", "a b c", "joined")
    + pool("joined", "small", "pool: AVE kernel_size: 3 stride: 2 pad: 1")
    + classifier("small")
)
# Channels that fill no pack, and layers that know only Caffe's order.
ODD = (
    conv("data", "stem", 6, 5, "stride: 3")
    + layer("Softmax", "stem", "soft")
    + conv("soft", "up", 5, 4, "stride: 2", "Deconvolution")
    + layer("Slice", "up", "left right", "slice_param { slice_point: 2 }")
    + layer("PReLU", "right", "right")
    + layer("Concat", "right left", "swapped")
    + layer("Concat", "swapped up", "tall", "concat_param { axis: 2 }", "stack")
    + conv("tall", "last", 3)
    + classifier("last")
)
NETS = {"residual": RESIDUAL, "inception": INCEPTION, "odd": ODD}


def solver_for(layers, shape=(4, 3, 18, 15), options="", net_options=""):
    """With the same weights and batch on every call."""
    caffe.set_random_seed(1)
    net = write(f"{net_options} {inputs(data=shape, label=shape[:1])} {layers}")
    settings = f'net: "{net}" base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" {options}'
    solver = caffe.get_solver(write(settings))
    solver.net.blobs["data"].data[...] = np.random.default_rng(0).standard_normal(shape)
    solver.net.blobs["label"].data[...] = np.arange(shape[0]) % 4
    return solver


def random_layers(random):
    """Every blob has the image's size. All that nothing else reads are joined for the loss."""
    channels, unread = {"b0": 8}, {"b0"}
    text = conv("data", "b0", 8, 3)
    for number in range(1, 12):
        top, count = f"b{number}", int(random.choice([1, 3, 4, 8]))
        bottom = str(random.choice([*channels, *sorted(unread) * 2]))
        other = str(
            random.choice([name for name in channels if channels[name] == channels[bottom]])
        )
        both, own = f"{bottom} {other}", channels[bottom]
        if bottom in unread and random.random() < 0.5:
            top = bottom
        choices = [
            (layer("ReLU", bottom, top, f"relu_param {{ negative_slope: {count % 2 / 4} }}"), own),
            (layer("ReLU", bottom, top), own),
            (layer("TanH", bottom, top), own),
            (layer("PReLU", bottom, top), own),
            (layer("Dropout", bottom, top), own),
            (layer("BatchNorm", bottom, top), own),
            (layer("Scale", bottom, top, "scale_param { bias_term: true }"), own),
            (layer("Power", bottom, top, "power_param { scale: 0.5 shift: 1 }"), own),
        ]
        if top != bottom:
            operation = random.choice(["SUM coeff: 1 coeff: -2", "SUM", "PROD"])
            mean = pool(other, f"{top}m", "pool: AVE global_pooling: true")
            flat = layer("Flatten", f"{top}m", f"{top}f", name=f"{top}f")
            slices = layer("Slice", bottom, f"{top}l {top}r", "slice_param { slice_point: 1 }", "s")
            choices = [
                *choices[::2],
                (conv(bottom, top, count, count % 4 or 1), count),
                (normalized(bottom, top, count), count),
                (conv(bottom, top, own, 3, f"group: {own}"), own),
                (conv(bottom, top, count, 3, kind="Deconvolution"), count),
                (pool(bottom, top, "pool: AVE kernel_size: 3 pad: 1"), own),
                (layer("LRN", bottom, top, "lrn_param { local_size: 3 alpha: 1 }"), own),
                (layer("Softmax", bottom, top), own),
                (layer("Eltwise", both, top, f"eltwise_param {{ operation: {operation} }}"), own),
                (layer("Eltwise", both, top), own),
                (layer("Concat", both, top), 2 * own),
                (
                    mean
                    + flat
                    + layer("Scale", f"{bottom} {top}f", top, "scale_param { axis: 0 }"),
                    own,
                ),
                *([(slices + layer("Concat", f"{top}r {top}l", top), own)] * (own > 1)),
            ]
        chosen, channels[top] = choices[random.integers(len(choices))]
        text += chosen
        unread = {name for name in unread if f'bottom: "{name}"' not in chosen} | {top}
    return text + layer("Concat", " ".join(sorted(unread)), "all") + classifier("all")
