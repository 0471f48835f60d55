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


def has_untrained_layers(net: Net, test_nets: Sequence[Net]) -> bool:
    """Whether a test net has weights of its own, which no snapshot holds."""
    return any(name not in net.params for test_net in test_nets for name in test_net.params)
