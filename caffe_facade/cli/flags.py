"""Flags that several commands share."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from caffe_facade import runtime
from caffe_facade.backends.cuda import driver
from caffe_facade.data.db.databases import BACKENDS
from caffe_facade.deploy.comparison import TOLERANCE
from caffe_facade.ops.geometry import Shape
from caffe_facade.util import glog


def add_flag(parser: ArgumentParser, name: str, help: str, **options: Any) -> None:
    """Caffe takes each flag with one dash or two."""
    parser.add_argument(f"-{name}", f"--{name}", help=help, **options)


def add_switch(parser: ArgumentParser, name: str, help: str) -> None:
    """A flag that is off unless given, in gflags' forms: -x, -nox, -x=true and -x=false.

    It never takes the next argument, so each value is an option of its own to argparse.
    """
    add_flag(parser, name, help, action="store_true")
    add_flag(parser, f"no{name}", SUPPRESS, dest=name, action="store_false", default=False)
    for value, words in (True, "true t yes y 1"), (False, "false f no n 0"):
        for word in {*words.split(), *words.title().split(), *words.upper().split()}:
            options = {"dest": name, "action": "store_const", "const": value}
            add_flag(parser, f"{name}={word}", SUPPRESS, **options)


def add_backend_flag(parser: ArgumentParser, default: str) -> None:
    help = f"the kind of database (default: {default})"
    add_flag(parser, "backend", help, choices=BACKENDS, default=default)


def add_mnist_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", type=Path, help="an IDX file of images")
    parser.add_argument("labels", type=Path, help="an IDX file of labels")
    parser.add_argument("database", type=Path, help="the folder to create")


def add_upgrade_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the old file")
    parser.add_argument("target", type=Path, help="the file to write, which may be the same")


def add_gpu_flag(parser: ArgumentParser, default_help: str) -> None:
    help = f"a GPU's number, `all`, or `none` for the CPU (default: {default_help})"
    add_flag(parser, "gpu", help, type=_gpu_choice, default="")


def add_precision_flag(parser: ArgumentParser) -> None:
    help = "tf32 (GPUs) and bf16 multiply faster, with 10 or 7 bits (default: float32)"
    add_flag(parser, "precision", help, choices=runtime.PRECISIONS, default="float32")


def add_trace_flag(parser: ArgumentParser) -> None:
    add_flag(parser, "trace", "write a timeline to this JSON file, for Perfetto to open")


def add_state_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "level", "the net's level, for include and exclude rules", type=_level)
    add_flag(parser, "stage", "the net's stages, separated by commas", type=comma_list, default=[])


def add_model_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "model", "the net's prototxt", required=True)
    add_flag(parser, "iterations", "batches to run (default: 50)", type=positive, default=50)
    add_gpu_flag(parser, "none")
    add_precision_flag(parser)
    add_state_flags(parser)


def add_deploy_flags(parser: ArgumentParser, output_help: str, peer: str) -> None:
    """For a command that writes a deploy net in another form, and compares it with `peer`."""
    add_flag(parser, "model", "the net's deploy prototxt", required=True)
    add_flag(parser, "weights", "its caffemodel")
    add_flag(parser, "output", output_help, required=True)
    help = "an input's shape, as 1,3,224,224 or BLOB=1,3,224,224 (default: the prototxt's)"
    add_flag(parser, "input_shape", help, type=named_shape, action="append", default=[])
    help = "the blobs to stop at, separated by commas (default: the net's outputs)"
    add_flag(parser, "outputs", help, type=comma_list, action="extend", default=[])
    add_switch(parser, "check", f"compare with {peer} (the default; -nocheck does not)")
    parser.set_defaults(check=True)
    help = f"the greatest difference, relative to an output's largest value (default: {TOLERANCE})"
    add_flag(parser, "tolerance", help, type=float, default=TOLERANCE)
    add_state_flags(parser)


def deploy_options(flags: Namespace) -> dict[str, Any]:
    return {
        "input_shape": dict(flags.input_shape),
        "outputs": flags.outputs,
        "check": flags.check,
        "tolerance": flags.tolerance,
        "level": flags.level or 0,
        "stages": flags.stage,
    }


def chosen_gpus(flags: Namespace) -> list[int] | None:
    """None if the flag was not given."""
    if not flags.gpu:
        return None
    if flags.gpu == "none" or runtime.held_to_cpu(f"-gpu {flags.gpu}"):
        return []
    if flags.gpu == "all":
        return list(range(driver.device_count()))
    return [int(index) for index in flags.gpu.split(",")]


def use_first_gpu(flags: Namespace) -> None:
    gpus = chosen_gpus(flags)
    runtime.use_gpu(gpus[0] if gpus else None)
    if gpus:
        glog.info(f"Use GPU with device ID {gpus[0]}")
        glog.info(f"GPU device name: {runtime.chosen_gpu().name}")
    else:
        glog.info("Use CPU.")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"{text!r} is not a positive 32-bit integer")
    return int(text)


def named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    return name, tuple(map(positive, sizes.replace("x", ",").split(",")))


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ArgumentTypeError(f"{text!r} is not a 32-bit integer from 0 up")
    return int(text)


def _level(text: str) -> int:
    if not text.removeprefix("-").isdecimal() or abs(int(text)) >= 2**31:
        raise ArgumentTypeError(f"{text!r} is not a 32-bit integer")
    return int(text)


def _gpu_choice(text: str) -> str:
    if text not in ("", "all", "none") and not all(part.isdecimal() for part in text.split(",")):
        raise ArgumentTypeError(f"{text!r} is not a list of GPU numbers, `all` or `none`")
    return text


def comma_list(text: str) -> list[str]:
    return [name for name in text.split(",") if name]
