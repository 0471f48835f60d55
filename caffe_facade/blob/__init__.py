"""Shapes, and data and diff kept coherent between the host and a GPU."""

from caffe_facade.blob.blob import Blob

__all__ = ["Blob"]
