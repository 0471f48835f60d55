"""From a definition to a graph of layers, and the passes over it."""

from caffe_facade.net.net import Net

__all__ = ["Net"]
