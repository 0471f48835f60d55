"""Turns a deploy net into an ONNX model, and checks the result with ONNX Runtime."""

from caffe_facade.deploy.comparison import Difference
from caffe_facade.onnx_export.export import export_onnx
from caffe_facade.onnx_export.report import Report

__all__ = ["Difference", "Report", "export_onnx"]
