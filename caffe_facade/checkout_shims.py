"""Stands in for a Caffe checkout: its built tools, and its `caffe` package."""

import multiprocessing.spawn
import os
import runpy
import shlex
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from caffe_facade.alias import bind_caffe
from caffe_facade.errors import CaffeError, FileError
from caffe_facade.formats.files import file_errors, read_bytes, write_bytes

_SIGNATURE = "#!/bin/sh\n# Written by `caffe-facade link`.\n"
# By their folder under build/. The empty name is the `caffe` command itself.
_COMMANDS = {
    "tools": [
        "",
        "compute_image_mean",
        "convert_annoset",
        "convert_imageset",
        "extract_features",
        "upgrade_net_proto_binary",
        "upgrade_net_proto_text",
        "upgrade_solver_proto_text",
    ],
    "examples/cifar10": ["convert_cifar_data"],
    "examples/mnist": ["convert_mnist_data"],
    "examples/siamese": ["convert_mnist_siamese_data"],
}


def write_launchers(folder: Path) -> list[Path]:
    """`folder` is a project's root, its `build` folder, or the `tools` folder alone."""
    name = folder.absolute().name
    build = folder if name == "build" else folder / "build"
    places = {build / place: commands for place, commands in _COMMANDS.items()}
    launchers = {
        place / f"{command or 'caffe'}{ending}": command
        for place, commands in ({folder: _COMMANDS["tools"]} if name == "tools" else places).items()
        for command in commands
        for ending in ("", ".bin")
    }
    for path in launchers:
        if os.path.lexists(path) and not read_bytes(path).startswith(_SIGNATURE.encode()):
            raise FileError(f"{path} exists, and is not one of our launchers. Move it away first.")
    for path, command in launchers.items():
        # With -P, a folder named caffe_facade in the working folder cannot stand in for this one.
        words = [sys.executable, "-P", "-m", "caffe_facade", *filter(None, [command])]
        with file_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, os.fsencode(f'{_SIGNATURE}exec {shlex.join(words)} "$@"\n'))
            path.chmod(0o755)
    return list(launchers)


def run_script(script: str, arguments: Sequence[str]) -> None:
    """Run it as Python would, but with `caffe` bound before it can put another on `sys.path`."""
    read_bytes(script)  # So that a missing script is our error, and not a traceback.
    _bind_caffe_here_and_in_children()
    sys.argv[:] = script, *arguments
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    except CaffeError as error:
        # The command would print only the message, but the script's author needs the line.
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1) from None


def _bind_caffe_here_and_in_children() -> None:
    """A spawned child unpickles what its parent prepared, and only then imports the script."""
    bind_caffe()
    if _CheckoutFinder not in sys.meta_path:
        sys.meta_path.append(_CheckoutFinder)
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_binding(name: str) -> dict[str, Any]:
        return {**prepare(name), "caffe_facade": _BindsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = prepare_binding
    # By default a fork server imports the script, before any child has been prepared.
    multiprocessing.set_forkserver_preload([])


class _CheckoutFinder:
    """Finds a module that only the user's own Caffe has, such as SSD's `caffe.model_libs`.

    It is asked last, so it never hides one of ours. `caffe.X` is an alias of `caffe_facade.X`.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package != "caffe_facade" or not inner:
            return None
        # The script may be anywhere inside the checkout, and is often run from its root.
        around = [Path.cwd(), *Path(sys.argv[0]).absolute().parents]
        roots = [*map(Path, sys.path), *(folder / "python" for folder in around)]
        folders = [str(root.joinpath("caffe", *inner[:-1])) for root in roots]
        spec = PathFinder.find_spec(name, folders)
        return spec if spec and spec.origin else None  # A bare folder, such as imagenet/, has none.


class _BindsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _bind_caffe_here_and_in_children, ()
