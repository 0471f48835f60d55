"""Caffe's layer types: their options, their shapes, and the ops that compute them."""

from caffe_facade.layer_types import (  # noqa: F401 (importing a family registers its types)
    activations,
    classification,
    convolution,
    inner_product,
    pooling,
    routing,
    sources,
)
from caffe_facade.layer_types.registry import create_layer, layer_type_list

__all__ = ["create_layer", "layer_type_list"]
