"""SSD's data layer, which is in no deployed net."""

from caffe_facade.onnx_export.registry import refuses

refuses("AnnotatedData", "it reads files. Put an Input layer in its place.")
