"""Imports OpenCV, which is an optional extra."""

from typing import Any

from caffe_facade.errors import UsageError


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise UsageError(
            "resize_param, distort_param and bicubic need the opencv extra: "
            f"pip install 'caffe_facade[opencv]' ({error})."
        ) from None
    # We spread images over threads ourselves. OpenCV's pool would compete with the net for the
    # cores, and a forked child would wait for threads that it does not have.
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(1)
    return cv2
