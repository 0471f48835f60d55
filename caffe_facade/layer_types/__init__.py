"""Caffe's layer types: their options, their shapes, and the ops that compute them."""

import importlib
import pkgutil

from caffe_facade.layer_types.registry import create_layer, layer_type_list

__all__ = ["create_layer", "layer_type_list"]

# Importing a family's module registers its types.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
