"""Layers that move, choose or resize values, and those whose tops are constants."""

import numpy as np

from caffe_facade.deploy.options import draws_at_random
from caffe_facade.layer_types.forks.channel_filter import ChannelFilter
from caffe_facade.torch_export.module import Weight
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, once, quoted, unless


@converts("Input", "MemoryData", "Silence")
def nothing(site: Site, *xs: str) -> list[str]:
    """The first two become the arguments of forward."""
    return []


@converts("Parameter")
def parameter(site: Site) -> str:
    return site.apply(call("Learned", site.node.tops[0].shape), **site.weights("weight"))


@converts("DummyData", unless=draws_at_random)
def dummy_data(site: Site) -> list[str]:
    values = [filler.value for filler in site.spec.dummy_data_param.data_filler] or [0.0]
    return [
        site.apply(call("Constant", top.shape, values[number % len(values)]))
        for number, top in enumerate(site.node.tops)
    ]


@converts("Split")
def split(site: Site, x: str) -> list[str]:
    return [x] * len(site.tops)


@converts("Flatten")
def flatten(site: Site, x: str) -> str:
    options = site.spec.flatten_param
    return call(f"{x}.flatten", options.axis, *[options.end_axis] * (options.end_axis != -1))


@converts("Reshape")
def reshape(site: Site, x: str) -> str:
    options, rank = site.spec.reshape_param, len(site.shape)
    start = options.axis if options.axis >= 0 else rank + 1 + options.axis
    stop = rank if options.num_axes == -1 else start + options.num_axes
    own = [f"{x}.shape[{axis}]" for axis in range(rank)]
    new = [str(size) if size else own[axis] for axis, size in enumerate(options.shape.dim, start)]
    return call(f"{x}.reshape", *([*own[:start], *new, *own[stop:]] or ["()"]))


@converts("Concat")
def concat(site: Site, *xs: str) -> str:
    options = site.spec.concat_param
    axis = options.concat_dim if options.HasField("concat_dim") else options.axis
    return call("torch.cat", list(xs), dim=axis) if xs[1:] else xs[0]


@converts("Slice")
def slice_(site: Site, x: str) -> str:
    options, count = site.spec.slice_param, len(site.tops)
    axis = options.slice_dim if options.HasField("slice_dim") else options.axis
    if options.slice_point:
        return call(f"{x}.tensor_split", list(options.slice_point), dim=axis)
    return call(f"{x}.chunk", count, dim=axis) if count > 1 else x


@converts("Crop", "AutoCrop")
def crop(site: Site, x: str, like: str) -> str:
    return call("crop_like", x, like, offsets=tuple(site.layer.starts[site.layer.axis :]))


def _trimmed(x: str, margins: list[tuple[int, int]]) -> str:
    """Without that many elements at the start and at the end of each axis."""
    if not any(map(any, margins)):
        return x
    return f"{x}[{', '.join(str(a or '') + ':' + str(-b or '') for a, b in margins)}]"


@converts("CropCenter")
def crop_center(site: Site, x: str) -> str:
    return _trimmed(x, [(margin, margin) for margin in site.layer.starts])


@converts("Tile")
def tile(site: Site, x: str) -> str:
    repeats = [1] * len(site.shape)
    repeats[site.spec.tile_param.axis] = site.spec.tile_param.tiles
    return call(f"{x}.repeat", *repeats)


@converts("Permute", "Transpose")
def permute(site: Site, x: str) -> str:
    return call(f"{x}.permute", *site.layer.order) if site.shape else x


@converts("Flip", "Reverse")
def reverse(site: Site, x: str) -> str:
    return call(f"{x}.flip", *axes) if (axes := site.layer.reversed_axes) else x


@converts("ShuffleChannel")
def shuffle_channel(site: Site, x: str) -> str:
    return f"{x}.unflatten(1, ({site.layer.group}, -1)).transpose(1, 2).flatten(1, 2)"


@converts("Reorg")
def reorg(site: Site, x: str) -> str:
    options = site.spec.reorg_param
    return site.apply(call("Reorg", options.stride, reverse=unless(options.reverse, False)), x)


@converts("Interp")
def interp(site: Site, x: str, like: str = "") -> str:
    options = site.spec.interp_param
    x = _trimmed(x, [(0, 0)] * 2 + [(-options.pad_beg, -options.pad_end)] * 2)
    bilinear: dict[str, str | bool] = {"mode": quoted("bilinear"), "align_corners": True}
    if like:
        return call("F.interpolate", x, f"{like}.shape[2:]", **bilinear)
    if site.layer.has_size:
        return site.apply(call("nn.Upsample", (options.height, options.width), **bilinear), x)
    zoom, shrink = unless(options.zoom_factor, 1), unless(options.shrink_factor, 1)
    return site.apply(call("Interp", zoom=zoom, shrink=shrink), x)


@converts("Unpooling", "Upsample")
def upsample(site: Site, x: str, mask: str = "") -> str:
    options, scales = site.spec.upsample_param, site.layer.scales
    if not mask:
        # The default mode multiplies by a rounded 1 / scale, and so may take the wrong pixel.
        mode = None if scales[0].bit_count() == 1 else quoted("nearest-exact")
        return site.apply(call("nn.Upsample", scale_factor=once(scales), mode=mode), x)
    if site.spec.type == "Unpooling" or options.upsample_h:
        return site.apply(call("Unpool", size=site.node.tops[0].shape[2:]), x, mask)
    cut = unless((int(options.pad_out_h), int(options.pad_out_w)), (0, 0))
    return site.apply(call("Unpool", scale=scales, cut=cut), x, mask)


@converts("BatchReindex")
def batch_reindex(site: Site, x: str, indices: str) -> str:
    return f"{x}.index_select(0, {indices}.long())"


@converts("Filter")
def filter_(site: Site, *xs: str) -> str:
    if not isinstance(site.layer, ChannelFilter):
        return site.apply("Filter()", *xs)
    kept = Weight(site.layer.kept().astype(np.int64), is_buffer=True)
    constructor = call("Select", kept.values.size, axis=unless(site.layer.axis, 1))
    return site.apply(constructor, *xs, kept=kept)


@converts("ArgMax")
def arg_max(site: Site, x: str) -> str:
    options = site.spec.argmax_param
    constructor = call(
        "ArgMax",
        top_k=unless(options.top_k, 1),
        axis=options.axis if options.HasField("axis") else None,
        values=unless(options.out_max_val, False),
    )
    return site.apply(constructor, x)


@converts("Triu")
def triu(site: Site, x: str) -> str:
    return call(f"{x}.triu", site.spec.triu_param.diagonal)
