"""Accelerations that the environment can turn off, and that give way when they fail."""

import os

from caffe_facade import glog
from caffe_facade.errors import UsageError

GRAPHS, CUDNN = "CAFFE_FACADE_CUDA_GRAPHS", "CAFFE_FACADE_CUDNN"
_warned_of: set[str] = set()


def is_on(variable: str) -> bool:
    setting = os.environ.get(variable, "")
    if setting not in ("", "0", "1"):
        raise UsageError(f"{variable} is {setting!r}, but can only be 0, 1 or unset.")
    return setting != "0"


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned_of:
        _warned_of.add(topic)
        glog.warning(message)
