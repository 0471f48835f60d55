"""Pooling, by PyTorch's own modules wherever they give Caffe's result at every input size."""

from typing import NamedTuple

from caffe_facade.deploy.options import pooling_method
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, once, unless

_HELPERS = {"MAX": "MaxPool", "AVE": "AvgPool", "STOCHASTIC": "StochasticPool"}


class _Windows(NamedTuple):
    kernel: Shape
    stride: Shape
    pad: Shape
    ceil_mode: bool

    def suit_pytorch(self, method: str) -> bool:
        """Both round alike, and divide a window that overhangs by the same number. But:

        - PyTorch refuses a pad above half the kernel, and a 3-D mean of less than a kernel.
        - It always drops a last window that begins beyond the input, and Caffe only if it pads.
          Without padding, it takes a stride above the kernel for such a window to arise.
        """
        rank = len(self.kernel)
        if method == "STOCHASTIC" or (method == "AVE" and rank == 3):
            return False
        for kernel, stride, pad in zip(self.kernel, self.stride, self.pad, strict=True):
            is_padded = any(self.pad) if rank == 2 else pad > 0
            if pad > kernel // 2 or (self.ceil_mode and stride > kernel and not is_padded):
                return False
        return True


def _windows(site: Site) -> _Windows:
    w = site.layer.windows
    axes = [
        (w.kernel_height, w.stride_height, w.pad_height),
        (w.kernel_width, w.stride_width, w.pad_width),
    ]
    if len(site.shape) == 5:
        w = site.layer.frame_windows
        axes.insert(0, (w.kernel_height, w.stride_height, w.pad_height) if w else (1, 1, 0))
    kernel, stride, pad = zip(*axes, strict=True)
    return _Windows(kernel, stride, pad, not site.layer.rounds_down)


def _samples(spec: LayerParameter) -> str | None:
    is_random = pooling_method(spec) == "STOCHASTIC" and spec.phase == TRAIN
    return "phase: TRAIN has it pool at random in testing too." if is_random else None


def _constructor(site: Site, has_mask: bool) -> str:
    method, w = pooling_method(site.spec), _windows(site)
    helper, indices = _HELPERS[method], unless(has_mask, False)
    builtin = f"{helper}{len(w.kernel)}d"
    if site.spec.pooling_param.global_pooling:
        if method == "STOCHASTIC":
            return call(helper, "None")
        return call(f"nn.Adaptive{builtin}", 1, return_indices=indices)
    if w.suit_pytorch(method):
        return call(
            f"nn.{builtin}",
            kernel_size=once(w.kernel),
            stride=once(w.stride),
            padding=unless(once(w.pad), 0),
            ceil_mode=unless(w.ceil_mode and max(w.stride) > 1, False),
            return_indices=indices,
        )
    return call(
        "MaxPoolWithMask" if has_mask else helper,
        kernel_size=w.kernel,
        stride=w.stride,
        padding=unless(w.pad, (0, 0)),
        ceil_mode=unless(w.ceil_mode, True),
    )


@converts("NdPooling", "Pooling", unless=_samples)
def pooling(site: Site, x: str) -> str:
    masks = site.tops[1:]
    site.afterwards += [f"{mask} = {mask}.float()" for mask in masks]
    return site.apply(_constructor(site, bool(masks)), x)


@converts("SPP", unless=_samples)
def pyramid(site: Site, x: str) -> str:
    levels = site.spec.spp_param.pyramid_height
    return site.apply(call("SpatialPyramid", levels, _HELPERS[pooling_method(site.spec)]), x)
