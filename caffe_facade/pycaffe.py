"""The module in which pycaffe defines `Net`, and from which some scripts import it."""

from caffe_facade._caffe import *  # noqa: F403
