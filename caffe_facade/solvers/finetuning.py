"""Starts a solver's nets from trained weights."""

from collections.abc import Sequence

from caffe_facade import glog
from caffe_facade.net import Net
from caffe_facade.net.weights import load_weight_files


def load_starting_weights(nets: Sequence[Net], paths: Sequence[str]) -> None:
    """`nets` are the training net, and then the test nets."""
    for path in paths:
        glog.info(f"Finetuning from {path}")
    if paths:
        load_weight_files([net._graph for net in nets], paths)
