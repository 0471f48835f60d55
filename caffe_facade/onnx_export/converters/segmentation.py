"""The forks' layers for nets that label or redraw every pixel, and Mish."""

from caffe_facade.onnx_export.builder import END, Value
from caffe_facade.onnx_export.converters.forks import has_one_size, upsample
from caffe_facade.onnx_export.registry import REFUSED, Site, converts, refuses

refuses("DenseImageData ImageLabelmapData ImageSegData", REFUSED["ImageData"])
refuses("SegAccuracy", REFUSED["Accuracy"])
refuses("SoftmaxWithLossOHEM", REFUSED["SoftmaxWithLoss"])
converts("Unpooling", any_size=has_one_size)(upsample)


@converts("CropCenter", any_size=True)
def crop_center(site: Site, x: Value) -> Value:
    margins = site.layer.starts
    return x.op("Slice", margins, [-margin or END for margin in margins]) if any(margins) else x


@converts("Mish", any_size=True)
def mish(site: Site, x: Value) -> Value:
    return x * x.op("Softplus").op("Tanh")
