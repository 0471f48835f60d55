"""The module in which pycaffe defines `Net`, and from which some scripts import it."""

from caffe_facade._caffe import *  # noqa: F403
from caffe_facade._caffe import __getattr__  # noqa: F401 (For NCCL.)
