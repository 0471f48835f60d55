"""Layers that choose rows by their indices, or find the indices of the greatest values."""

from caffe_facade.layer_types.forks.channel_filter import ChannelFilter
from caffe_facade.onnx_export.builder import END, FLOAT, INT64, Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("Embed", any_size=True)
def embed(site: Site, indices: Value) -> Value:
    rows = site.param(0).op("Gather", indices.cast(INT64))
    return rows + site.param(1) if site.spec.embed_param.bias_term else rows


@converts("BatchReindex", any_size=True)
def batch_reindex(site: Site, x: Value, indices: Value) -> Value:
    return x.op("Gather", indices.cast(INT64))


@converts("Filter", any_size=True)
def filter_(site: Site, *bottoms: Value) -> list[Value]:
    if isinstance(site.layer, ChannelFilter):
        return [bottoms[0].op("Gather", site.layer.kept(), axis=site.layer.axis)]
    chosen = bottoms[-1].reshape(-1).op("Equal", 0.0).op("Not")
    return [x.op("Compress", chosen, axis=0) for x in bottoms[:-1]]


def _greatest(x: Value, axis: int, count: int) -> tuple[Value, Value]:
    """Values and their places. In Caffe a tie goes to the last, and in TopK to the first."""
    if count == 1:
        places = x.op("ArgMax", axis=axis, select_last_index=1)
    else:
        backwards = x.op("Slice", [-1], [-END], [axis], [-1])
        _, from_end = x.builder.ops("TopK", [backwards, [count]], 2, axis=axis)
        places = x.op("Shape", start=axis, end=axis + 1) - 1 - from_end
    return x.op("GatherElements", places, axis=axis), places.cast(FLOAT)


@converts("ArgMax", any_size=True)
def arg_max(site: Site, x: Value) -> Value:
    options = site.spec.argmax_param
    if options.HasField("axis"):
        values, places = _greatest(x, options.axis % len(x.shape), options.top_k)
        return values if options.out_max_val else places
    values, places = _greatest(x.op("Flatten"), 1, options.top_k)
    rows = places.op("Concat", values, axis=1) if options.out_max_val else places
    return rows.reshape(0, *site.top_shape[1:])


@converts("Triu", any_size=True)
def triu(site: Site, x: Value) -> Value:
    return x.op("Trilu", site.spec.triu_param.diagonal)
