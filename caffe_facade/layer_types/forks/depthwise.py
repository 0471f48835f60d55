"""The names under which forks added a fast convolution with a filter for each channel."""

from caffe_facade.layer_types.base import Blobs, around_axis
from caffe_facade.layer_types.convolution import Convolution
from caffe_facade.layer_types.registry import register


@register
class DepthwiseConvolution(Convolution):
    """A Convolution in all but name. Its definition gives `group`."""


@register
class ConvolutionDepthwise(Convolution):
    """One filter for each channel. As in its fork, `group` and `num_output` have no say."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.convolution_param
        channels = around_axis(options.axis, bottoms[0].shape)[1]
        options.group = options.num_output = max(channels, 1)
        super().setup(bottoms, tops)
