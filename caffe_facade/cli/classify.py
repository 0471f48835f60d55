"""Classify images with a trained net, and save the scores."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial

from caffe_facade import runtime
from caffe_facade.classifier import Classifier
from caffe_facade.cli.flags import add_flag, positive
from caffe_facade.tools.predictions import classify_files, read_mean


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input_file", help="an image, a folder, or a .npy array of images")
    parser.add_argument("output_file", help="the .npy file for the scores")
    add_flag(parser, "model_def", "the net's deploy prototxt", required=True)
    add_flag(parser, "pretrained_model", "its caffemodel", required=True)
    add_flag(parser, "gpu", "run on GPU 0", action="store_true")
    add_flag(parser, "center_only", "score the centre crop, not ten crops", action="store_true")
    help = "height,width to resize to before cropping (default: 256,256)"
    add_flag(parser, "images_dim", help, type=_sizes, default="256,256")
    add_flag(parser, "mean_file", "a .npy or .binaryproto mean to subtract (default: none)")
    add_flag(parser, "input_scale", "multiplies after the mean is subtracted", type=float)
    help = "multiplies pixels in [0, 1] before that (default: 255)"
    add_flag(parser, "raw_scale", help, type=float, default=255.0)
    help = "the order of the channels; '' for a grey net (default: 2,1,0, which makes BGR)"
    add_flag(parser, "channel_swap", help, type=_order, default="2,1,0")
    add_flag(parser, "ext", "the extension of a folder's images (default: jpg)", default="jpg")


def run(flags: Namespace) -> None:
    runtime.use_gpu(0 if flags.gpu else None)
    net = Classifier(
        flags.model_def,
        flags.pretrained_model,
        image_dims=flags.images_dim,
        mean=read_mean(flags.mean_file),
        input_scale=flags.input_scale,
        raw_scale=flags.raw_scale,
        channel_swap=flags.channel_swap or None,
    )
    predict = partial(net.predict, oversample=not flags.center_only)
    color = net.blobs[net.inputs[0]].shape[1] != 1
    print(classify_files(predict, flags.input_file, flags.ext, color, flags.output_file))


def _sizes(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]


def _order(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not set(parts) <= set(map(str, range(len(parts)))):
        raise ArgumentTypeError(f"{text!r} is not an order of channels, such as 2,1,0")
    return list(map(int, parts))
