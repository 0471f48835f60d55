import pytest

from caffe_facade import coord_map
from caffe_facade.net_spec import layers as L


def upsampled(data, pad=100, stride=32):
    """The outline of FCN-32s, whose published crop offset is 19."""
    top = L.ReLU(L.Convolution(data, kernel_size=3, pad=pad), in_place=True)
    for _ in range(5):
        top = L.Pooling(top, kernel_size=2, stride=2)
    top = L.Convolution(top, convolution_param={"kernel_size": 4, "dilation": 2})
    return L.Deconvolution(top, convolution_param={"kernel_size": 64, "stride": stride})


def test_fcn_is_cropped_at_its_published_offset():
    data = L.Input()
    cropped = coord_map.crop(upsampled(data), data)
    options = cropped.to_proto().layer[-1].crop_param
    assert (options.axis, list(options.offset)) == (2, [19])
    assert coord_map.coord_map_from_to(cropped, data) == (1, 1, 0)


@pytest.mark.parametrize("kernel", [{"kernel_size": [3, 7]}, {"kernel_h": 3, "kernel_w": 7}])
def test_each_axis_has_a_map_of_its_own(kernel):
    data = L.Input()
    axis, scale, shift = coord_map.coord_map_from_to(L.Convolution(data, stride=2, **kernel), data)
    assert (axis, list(scale), list(shift)) == (1, [2], [1, 3])


@pytest.mark.parametrize(("options", "cause"), [({"pad": 0}, "negative"), ({"stride": 8}, "scale")])
def test_an_impossible_crop_is_an_assertion_error(options, cause):
    data = L.Input()
    with pytest.raises(AssertionError, match=cause):
        coord_map.crop(upsampled(data, **options), data)


def test_blobs_without_a_common_frame_are_refused():
    data = L.Input()
    with pytest.raises(RuntimeError, match="no ancestor"):
        coord_map.crop(L.InnerProduct(data), data)
    with pytest.raises(coord_map.AxisMismatchException):
        coord_map.crop(*(L.Convolution(data, kernel_size=1, axis=axis) for axis in (1, 2)))


def test_a_long_residual_chain_is_walked_once():
    top = data = L.Input()
    for _ in range(200):
        top = L.Eltwise(top, L.Convolution(top, kernel_size=3, pad=1))
    assert coord_map.coord_map_from_to(top, data)[1:] == (1, 0)
