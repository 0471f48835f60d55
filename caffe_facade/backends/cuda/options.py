"""The back end's settings in the environment."""

import os

from caffe_facade.errors import UsageError

GRAPHS, CUDNN = "CAFFE_FACADE_CUDA_GRAPHS", "CAFFE_FACADE_CUDNN"
CUDNN_WORKSPACE, DEBUG = "CAFFE_FACADE_CUDNN_WORKSPACE", "CAFFE_FACADE_CUDA_DEBUG"
CHANNELS_LAST, AUTOTUNE = "CAFFE_FACADE_CHANNELS_LAST", "CAFFE_FACADE_AUTOTUNE"


def is_on(variable: str, default: bool = True) -> bool:
    setting = os.environ.get(variable, "")
    if setting not in ("", "0", "1"):
        raise UsageError(f"{variable} is {setting!r}, but can only be 0, 1 or unset.")
    return setting == "1" if setting else default


def debugging() -> bool:
    """Whether to suit compute-sanitizer, with line numbers and with allocations left unzeroed."""
    return is_on(DEBUG, default=False)


def cudnn_workspace_bytes() -> int | None:
    """The user's limit, if there is one."""
    setting = os.environ.get(CUDNN_WORKSPACE, "")
    if setting and not setting.isdecimal():
        raise UsageError(f"{CUDNN_WORKSPACE} is {setting!r}, but must be a whole number of MiB.")
    return int(setting) * 2**20 if setting else None
