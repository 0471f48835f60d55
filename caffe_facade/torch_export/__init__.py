"""Turns a deploy net into the source of a PyTorch module, and checks the result with PyTorch."""

from caffe_facade.deploy.comparison import Difference
from caffe_facade.torch_export.export import export_torch
from caffe_facade.torch_export.report import Report

__all__ = ["Difference", "Report", "export_torch"]
