"""As `cases`, for the types that only forks have."""

from math import prod

import numpy as np

from tests.onnx_export.cases import Case, N, block, case
from tests.support import layer


@case("Axpy")
def axpy(d, kind):
    shape = d.shape(2)
    return Case({"a": [*shape[:2], *[1] * d.int(0, 2)], "x": shape, "z": shape})


@case("BN")
def bn(d, kind):
    options = d.pick({"bn_mode": "LEARN"}, {"bn_mode": "INFERENCE"}, {"eps": 0.01})
    # Few values to a channel would leave SegNet's tiny eps to magnify rounding errors.
    return Case({"x": d.images(3)}, block("bn", **options) + d.pick("", " phase: TRAIN"), repeats=2)


@case("Normalize")
def normalize(d, kind):
    options = block(
        "norm", across_spatial=d.bool(), channel_shared=d.bool(), eps=d.pick(1e-10, 0.1)
    )
    return Case({"x": d.shape(2)}, options, repeats=2)


@case("Permute")
def permute(d, kind):
    shape = d.shape(1, 5)
    order = d.random.permutation(len(shape)).tolist()[: d.int(1, 5)]
    flatten = block("flatten", axis=d.axis(shape))  # The batch may now be on any axis.
    text = layer(kind, "x", "p", block("permute", order=order)) + layer(
        "Flatten", "p", "y", flatten
    )
    return Case({"x": shape}, text=text, repeats=2)


@case("ShuffleChannel")
def shuffle(d, kind):
    group = d.int(1, 3)
    shape = [N, group * d.int(1, 3), *d.ints(d.int(0, 2), 1, 3)]
    return Case({"x": shape}, block("shuffle_channel", group=group))


@case("Reorg")
def reorg(d, kind):
    s = d.int(1, 3)
    shape = [N, s * s * d.int(1, 2), s * d.int(1, 3), s * d.int(1, 3)]
    return Case({"x": shape}, block("reorg", stride=s, reverse=d.bool()))


@case("Interp")
def interp(d, kind):
    zoom, shrink = {"zoom_factor": d.int(1, 4)}, {"shrink_factor": d.int(1, 3)}
    options = d.pick(zoom, shrink, zoom | shrink, {"height": d.int(1, 12), "width": d.int(1, 12)})
    pads = {"pad_beg": d.pick(0, -1), "pad_end": d.pick(0, -1)}
    if not d.int(0, 3):
        return Case({"x": d.images(3), "like": d.images()}, block("interp", **pads), repeats=3)
    return Case({"x": d.images(3)}, block("interp", **options, **pads), repeats=3)


@case("Upsample")
def upsample(d, kind):
    shape = d.images(3)
    if d.bool():
        return Case({"x": shape}, block("upsample", scale=d.int(1, 7)), repeats=2)
    size = block("upsample", upsample_h=shape[2], upsample_w=shape[3])
    text = layer("Pooling", "x", "p mask", block("pooling", kernel_size=d.int(2, 3), stride=2))
    text += layer("Scale", "p", "q", block("scale", num_axes=-1)) + layer(kind, "q mask", "y", size)
    return Case({"x": shape}, text=text, repeats=2)


@case("ROIPooling", "PSROIPooling")
def regions(d, kind):
    shape, scale, parts = d.images(3, 12), d.pick(1, 0.25, 0.0625, 0.3), d.int(1, 3)
    if kind == "ROIPooling":
        grid = {"pooled_h": parts, "pooled_w": d.int(1, 7)}
        options = block("roi_pooling", **grid, spatial_scale=scale, pad_ratio=d.pick(0, 0.25))
    else:
        options = block("psroi_pooling", output_dim=shape[1], group_size=parts, spatial_scale=scale)
        shape[1] *= parts**2

    def boxes(random, size, batch):
        """Some are at halves, beyond the image or inside out."""
        corners = np.round(random.uniform(-2, 13, (size[0], 4)) / scale * 2) / 2
        corners[5:] = np.sort(corners[5:].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        return np.column_stack([random.integers(batch, size=size[0]), corners]).reshape(size)

    shapes = {"x": shape, "rois": [30, 5, *d.pick([], [1, 1])]}
    return Case(shapes, options, values={"rois": boxes}, repeats=2)


def priors(d):
    options = {"min_size": d.int(8, 20), "aspect_ratio": [2], "clip": d.bool(), "variance": 0.3}
    return layer("PriorBox", "map image", "priors", block("prior_box", **options))


@case("PriorBox")
def prior_box(d, kind):
    return Case({"map": d.images(), "image": d.images(20, 40)}, text=priors(d))


@case("DetectionOutput")
def detection_output(d, kind):
    cells, classes, is_shared = d.ints(2, 1, 4), d.int(1, 4), d.bool()
    nms = {"nms_threshold": d.pick(0.1, 0.45, 0.7, 0.9), "eta": d.pick(1, 1, 0.8)}
    options = {
        "num_classes": classes,
        "share_location": is_shared,
        "background_label_id": d.pick(0, 0, 1, -1),
        "code_type": d.pick("CENTER_SIZE", "CORNER", "CORNER_SIZE"),
        "variance_encoded_in_target": d.bool(),
        "keep_top_k": d.pick(-1, -1, 3, 20),
        "clip": d.bool(),
    }
    options |= d.pick({}, *({"confidence_threshold": least} for least in (0.25, 0.5, 0.875, 2)))
    options = block("detection_output", **options)[:-1]
    options += block("nms", **nms, **d.pick({}, {"top_k": 5}, {"top_k": 400})) + "}"
    count, spread = 3 * prod(cells), d.pick(0.05, 0.5)
    shapes = {
        "loc": [N, count * 4 * (1 if is_shared else classes)],
        "conf": [N, count * classes],
        "map": [1, 1, *cells],
        "image": [1, 1, 24, 24],
    }
    values = {
        "loc": lambda random, shape, batch: random.normal(0, spread, shape),
        "conf": lambda random, shape, batch: random.integers(9, size=shape) / 8,  # With ties.
    }
    text = priors(d) + layer(kind, "loc conf priors", "y", options)
    return Case(shapes, text=text, values=values, repeats=8)
