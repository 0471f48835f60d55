"""What both exporters ask of a layer's options. An objection gives its reason, or else None."""

from caffe_facade.proto.caffe_pb2 import LayerParameter


def draws_at_random(spec: LayerParameter) -> str | None:
    if any(filler.type != "constant" for filler in spec.dummy_data_param.data_filler):
        return "its filler is not constant. Put an Input layer in its place."
    return None


def gives_statistics(spec: LayerParameter) -> str | None:
    return "its tops for the statistics are for training. Remove them." if spec.top[1:] else None


def takes_labels(spec: LayerParameter) -> str | None:
    return "it scores a net against labels. Remove its second bottom." if spec.bottom[1:] else None


def pooling_method(spec: LayerParameter) -> str:
    """MAX, AVE or STOCHASTIC."""
    if spec.type == "SPP":
        return spec.spp_param.PoolMethod.Name(spec.spp_param.pool)
    return spec.pooling_param.PoolMethod.Name(spec.pooling_param.pool)
