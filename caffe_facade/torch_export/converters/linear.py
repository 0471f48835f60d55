"""Convolutions, the inner product and embeddings."""

from math import prod

from caffe_facade.errors import ExportError
from caffe_facade.torch_export.converters.arithmetic import add_bias
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, once, unless


@converts("InnerProduct")
def inner_product(site: Site, x: str, *given: str) -> str:
    """caffe-windows may give the weights and the bias as bottoms."""
    options, rank = site.spec.inner_product_param, len(site.shape)
    axis = options.axis % rank
    rows = x if axis == rank - 1 else f"{x}.flatten({axis})"
    if given:
        y = call("F.linear", rows, f"{given[0]}.flatten(1)", *(f"{b}.flatten()" for b in given[1:]))
        return add_bias(site, y, axis, axis + 1) if site.layer.blobs else y
    kind = "TransposedLinear" if options.transpose else "nn.Linear"
    sizes, bias = (prod(site.shape[axis:]), options.num_output), unless(options.bias_term, True)
    constructor = call("NormalizedLinear" if options.normalize else kind, *sizes, bias=bias)
    return site.apply(constructor, rows, **site.weights("weight", "bias"))


@converts("Embed")
def embed(site: Site, indices: str) -> str:
    options = site.spec.embed_param
    kind = "BiasedEmbedding" if options.bias_term else "nn.Embedding"
    constructor = call(kind, options.input_dim, options.num_output)
    return site.apply(constructor, f"{indices}.long()", **site.weights("weight", "bias"))


def _lengthened(site: Site, x: str) -> str:
    """Caffe lets a kernel overhang an input that is too small for it, and PyTorch does not."""
    geometry = site.layer.geometry
    if geometry.in_size == site.shape[len(site.shape) - len(geometry.kernel) :]:
        return x
    least = zip(geometry.reach, geometry.pad, strict=True)
    return call("pad_to", x, tuple(max(reach - 2 * pad, 1) for reach, pad in least))


@converts(
    "Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution", "NdConvolution"
)
def convolution(site: Site, *xs: str) -> list[str]:
    geometry, is_transposed = site.layer.geometry, site.spec.type == "Deconvolution"
    rank, kernel = len(geometry.kernel), geometry.kernel or (1,)
    if rank > 3:
        raise ExportError(
            f"it has {rank} spatial axes, but PyTorch convolves over at most 3. To end the net "
            "before it, name its bottom in -outputs."
        )
    constructor = call(
        f"nn.Conv{'Transpose' * is_transposed}{len(kernel)}d",
        *(geometry.in_channels, geometry.out_channels)[:: -1 if is_transposed else 1],
        kernel_size=once(kernel),
        stride=unless(once(geometry.stride or (1,)), 1),
        padding=unless(once(geometry.pad or (0,)), 0),
        dilation=unless(once(geometry.dilation or (1,)), 1),
        groups=unless(geometry.groups, 1),
        bias=unless(len(site.layer.blobs) == 2, True),
    )
    filters = site.weight(0, (geometry.out_channels, geometry.group_inputs, *kernel))
    module = site.module(constructor, **site.weights("weight", "bias") | {"weight": filters})
    axis = len(site.shape) - rank - 1

    def applied(x: str) -> str:
        """PyTorch needs at most one axis before the channels, and at least one after them."""
        images = x if is_transposed else _lengthened(site, x)
        if axis > 1:
            images += f".flatten(0, {axis - 1})"
        y = f"{module}({images})" if rank else f"{module}({images}[..., None])[..., 0]"
        return f"{y}.unflatten(0, {x}.shape[:{axis}])" if axis > 1 else y

    return list(map(applied, xs))


@converts("Im2col")
def im2col(site: Site, x: str) -> str:
    g = site.layer.geometry
    if not g.kernel:
        return x
    constructor = call("Im2col", g.kernel, stride=g.stride, padding=g.pad, dilation=g.dilation)
    return site.apply(constructor, _lengthened(site, x))
