"""Forks' layers that resize images, or put their elements in another order."""

from math import prod

import numpy as np

from caffe_facade.onnx_export.builder import END, INT64, Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("Permute")
def permute(site: Site, x: Value) -> Value:
    return x.transpose(*site.layer.order)


@converts("ShuffleChannel")
def shuffle_channel(site: Site, x: Value) -> Value:
    """After a Permute, the batch may be on any axis."""
    rank, group = len(x.shape), site.layer.group
    members = -1 if 1 in x.varying else x.shape[1] // group
    groups = x.reshape(0, group, members, *x.sizes(2, rank))
    return groups.transpose(0, 2, 1, *range(3, rank + 1)).reshape(*x.sizes())


@converts("Reorg")
def reorg(site: Site, x: Value) -> Value:
    moved = x.reshape(0, *site.layer.view[1:]).transpose(*site.layer.order)
    return moved.reshape(0, *site.top_shape[1:])


@converts("Interp")
def interp(site: Site, x: Value) -> Value:
    options, sizes = (
        site.spec.interp_param,
        site.builder.vector([*x.sizes(0, 2), *site.top_shape[2:]]),
    )
    if options.pad_beg or options.pad_end:
        x = x.op("Slice", [-options.pad_beg] * 2, [options.pad_end or END] * 2, [2, 3])
    return x.op(
        "Resize", None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )


@converts("Upsample")
def upsample(site: Site, x: Value, mask: Value | None = None) -> Value:
    if mask is None:
        scales = np.array([1, 1, *site.layer.scales], np.float32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x.op("Resize", None, scales, mode="nearest", **rounding)
    size = site.top_shape[2:]
    planes = site.builder.vector([*x.sizes(0, 2), prod(size)]).op("ConstantOfShape")
    planes = planes.op("ScatterElements", mask.merge(2, 4).cast(INT64), x.merge(2, 4), axis=2)
    return planes.reshape(0, 0, *size)
