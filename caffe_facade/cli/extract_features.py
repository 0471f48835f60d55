"""Run a net, and save the values of some of its blobs to databases."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import comma_list, positive, use_first_gpu
from caffe_facade.data.db.databases import BACKENDS
from caffe_facade.net import Net
from caffe_facade.proto.caffe_pb2 import TEST
from caffe_facade.tools.features import extract_features


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("weights", help="the caffemodel")
    parser.add_argument("model", help="a prototxt with a data layer")
    parser.add_argument("blobs", type=comma_list, help="names, separated by commas")
    parser.add_argument("databases", type=comma_list, help="a folder to create for each blob")
    parser.add_argument("batches", type=positive, help="how many to run")
    parser.add_argument("backend", choices=BACKENDS, help="the kind of database")
    parser.add_argument("mode", nargs="?", type=str.upper, choices=["CPU", "GPU"], default="CPU")
    parser.add_argument("device", nargs="?", type=_device, default=0, help="the GPU (default: 0)")


def run(flags: Namespace) -> None:
    flags.gpu = str(flags.device) if flags.mode == "GPU" else "none"
    use_first_gpu(flags)
    net = Net(flags.model, TEST, weights=flags.weights)
    extract_features(net, flags.blobs, flags.databases, flags.batches, flags.backend)


def _device(text: str) -> int:
    """The usage line of Caffe's tool reads DEVICE_ID=0, and scripts have copied it."""
    return int(text.removeprefix("DEVICE_ID="))
