"""video-caffe's convolution and pooling: the stock ones, with their windows given as shapes."""

from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import require_range
from caffe_facade.layer_types.convolution import Convolution
from caffe_facade.layer_types.pooling import Pooling
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import ConvolutionParameter, PoolingParameter

_DEFAULTS = {"kernel": 0, "stride": 1, "pad": 0}


@register
class NdConvolution(Convolution):
    """A Convolution that takes `kernel_shape`, `stride_shape` and `pad_shape`."""

    obeys = frozenset(f"convolution_param.{stem}_shape" for stem in _DEFAULTS)

    def _per_axis(self, name: str, stem: str | None, rank: int, default: int | None) -> Shape:
        if stem:
            return _dims(self.spec.convolution_param, name, stem, rank)
        if set(self.spec.convolution_param.dilation) - {1}:
            raise DefinitionError("it takes no dilation. A Convolution does, over any axes.")
        return (1,) * rank


@register
class NdPooling(Pooling):
    """A Pooling that takes `kernel_shape`, `stride_shape` and `pad_shape`."""

    obeys = frozenset(f"pooling_param.{stem}_shape" for stem in _DEFAULTS)

    def _per_axis(self, name: str, stem: str) -> Shape:
        # The fork demands a kernel_shape even where the bottom's size replaces it.
        if stem == "kernel" and self._options.global_pooling:
            return (0,) * self._rank
        return _dims(self._options, name, stem, self._rank)


def _dims(
    options: ConvolutionParameter | PoolingParameter, stock_name: str, stem: str, rank: int
) -> Shape:
    name, given = f"{stem}_shape", {field.name for field, _ in options.ListFields()}
    if unread := given & {stock_name, f"{stem}_h", f"{stem}_w"}:
        raise DefinitionError(f"it takes {name} in place of {min(unread)}.")
    if name not in given and stem != "kernel":
        return (_DEFAULTS[stem],) * rank
    dims = tuple(getattr(options, name).dim)
    if len(dims) != rank:
        raise DefinitionError(
            f"{name} has {len(dims)} dims, but needs one for each of the {rank} spatial axes."
        )
    require_range(name, dims, 0 if stem == "pad" else 1)
    return dims
