"""Layers that pass values on unchanged, and those whose tops are constants."""

from itertools import pairwise

from caffe_facade.deploy.options import draws_at_random
from caffe_facade.onnx_export.builder import END, Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("Input", "MemoryData", "Silence", any_size=True)
def nothing(site: Site, *xs: Value) -> list[Value]:
    """The first two become the model's inputs."""
    return []


@converts("Parameter", any_size=True)
def parameter(site: Site) -> Value:
    return site.param(0)


@converts("DummyData", unless=draws_at_random, any_size=True)
def dummy_data(site: Site) -> list[Value]:
    return [site.builder.constant(top.data.copy()) for top in site.node.tops]


@converts("Split", any_size=True)
def split(site: Site, x: Value) -> list[Value]:
    return [x] * len(site.spec.top)


@converts("Flatten", any_size=True)
def flatten(site: Site, x: Value) -> Value:
    options, rank = site.spec.flatten_param, len(x.shape)
    return x.merge(options.axis % rank, options.end_axis % rank + 1)


@converts("Reshape", any_size=True)
def reshape(site: Site, x: Value) -> Value:
    options, rank = site.spec.reshape_param, len(x.shape)
    start = options.axis if options.axis >= 0 else rank + 1 + options.axis
    stop = rank if options.num_axes == -1 else start + options.num_axes
    return x.reshape(*[0] * start, *options.shape.dim, *x.sizes(stop))


@converts("Concat", any_size=True)
def concat(site: Site, *xs: Value) -> Value:
    options = site.spec.concat_param
    axis = options.concat_dim if options.HasField("concat_dim") else options.axis
    return site.builder.op("Concat", *xs, axis=axis) if xs[1:] else xs[0]


@converts("Slice", any_size=True)
def slice_(site: Site, x: Value) -> list[Value]:
    options, tops = site.spec.slice_param, site.node.tops
    axis = (options.slice_dim if options.HasField("slice_dim") else options.axis) % len(x.shape)
    if not options.slice_point:
        return x.split(axis, len(tops)) if tops[1:] else [x]
    return [x.slice(axis, *ends) for ends in pairwise([0, *options.slice_point, END])]


@converts("Crop", "AutoCrop", any_size=True)
def crop(site: Site, x: Value, pattern: Value) -> Value:
    axes, starts = list(range(site.layer.axis, len(x.shape))), site.layer.starts[site.layer.axis :]
    stops = [pattern.size(axis) + start for axis, start in zip(axes, starts, strict=True)]
    return x.op("Slice", starts, site.builder.vector(stops), axes)


@converts("Tile", any_size=True)
def tile(site: Site, x: Value) -> Value:
    repeats = [1] * len(x.shape)
    repeats[site.spec.tile_param.axis] = site.spec.tile_param.tiles
    return x.op("Tile", repeats)
