"""Rewrites a deploy net without BatchNorm, Scale and Dropout, as Caffe's own two files."""

from caffe_facade.folding.report import Report
from caffe_facade.folding.steps import fold

__all__ = ["Report", "fold"]
