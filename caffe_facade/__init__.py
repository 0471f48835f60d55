"""Caffe for today's machines."""

__version__ = "1.0.0"
