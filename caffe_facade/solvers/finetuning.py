"""Starts a solver's nets from trained weights."""

from collections.abc import Sequence

from caffe_facade import glog
from caffe_facade.errors import CaffeError
from caffe_facade.net import Net
from caffe_facade.net.weights import load_weight_files


def load_starting_weights(nets: Sequence[Net], paths: Sequence[str]) -> None:
    """`nets` are the training net, and then the test nets."""
    for path in paths:
        glog.info(f"Finetuning from {path}")
    if paths:
        load_weight_files([net._graph for net in nets], paths)


def reload_untrained_layers(net: Net, test_nets: Sequence[Net], paths: Sequence[str]) -> None:
    """Before resuming, as no snapshot holds the weights that only a test net has."""
    if any(name not in net.params for test_net in test_nets for name in test_net.params):
        try:
            load_starting_weights([net, *test_nets], paths)
        except CaffeError as error:  # Training itself does not need them.
            glog.warning(f"The layers that only a test net has will start afresh. {error}")
