"""Starts a solver's nets from trained weights."""

from collections.abc import Sequence

from caffe_facade import glog
from caffe_facade.net import Net


def load_starting_weights(nets: Sequence[Net], paths: Sequence[str]) -> None:
    for path in paths:
        glog.info(f"Finetuning from {path}")
        for net in nets:
            net.copy_from(path)
