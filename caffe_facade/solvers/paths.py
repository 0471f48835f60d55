"""The files that a solver names: from the working folder, as in Caffe, or else from its own."""

import os
from contextlib import suppress

from caffe_facade.data.lists import first_image
from caffe_facade.errors import CaffeError
from caffe_facade.formats.files import on_disk
from caffe_facade.proto.caffe_pb2 import (
    ImageDataParameter,
    NetParameter,
    SolverParameter,
    WindowDataParameter,
)

# The options of layers, and their fields that name something to read.
_INPUTS = {
    "data_param": ("source",),
    "dense_image_data_param": ("source", "root_folder"),
    "detection_evaluate_param": ("name_size_file",),
    "hdf5_data_param": ("source",),
    "image_data_param": ("source", "root_folder"),
    "infogain_loss_param": ("source",),
    "transform_param": ("mean_file",),
    "video_data_param": ("source",),
    "window_data_param": ("source", "root_folder"),
}


def find(path: str, solver_file: str) -> str:
    """A path that is in neither folder stays as it is, for the error."""
    beside = _beside(solver_file, path)
    return beside if path and not _exists(path) and _exists(beside) else path


def _exists(path: str) -> bool:
    return os.path.exists(on_disk(path))


def weight_files(options: SolverParameter, solver_file: str) -> list[str]:
    paths = (path.strip() for listed in options.weights for path in listed.split(","))
    return [find(path, solver_file) for path in paths]


def find_inputs(definition: NetParameter, solver_file: str) -> None:
    """Point a net's layers at their data."""
    for layer in definition.layer:
        for name in filter(layer.HasField, _INPUTS):
            options = getattr(layer, name)
            for field in filter(options.HasField, _INPUTS[name]):
                path = getattr(options, field)
                if (found := find(path, solver_file)) != path:
                    setattr(options, field, found)
            if "root_folder" in _INPUTS[name]:
                _find_root(options, solver_file)


def snapshot_prefix(options: SolverParameter, solver_file: str) -> str:
    if options.snapshot and not options.HasField("snapshot_prefix"):
        return os.path.splitext(solver_file)[0]  # As in Caffe's master branch.
    prefix = os.fsdecode(options.snapshot_prefix)
    folder = os.path.dirname(prefix)
    return prefix if find(folder, solver_file) == folder else _beside(solver_file, prefix)


def snapshot_prefixes(options: SolverParameter, solver_file: str) -> list[str]:
    """Where earlier snapshots may be. A run that started in the solver's folder wrote there."""
    return [snapshot_prefix(options, solver_file), _beside(solver_file, options.snapshot_prefix)]


def _find_root(options: ImageDataParameter | WindowDataParameter, solver_file: str) -> None:
    """By the first image, as a root such as ./ is in both folders."""
    if not (os.path.dirname(solver_file) and os.path.isfile(options.source)):
        return
    with suppress(CaffeError):  # The layer will report a bad list.
        name = first_image(options.source, isinstance(options, WindowDataParameter))
        if find(path := os.fsdecode(options.root_folder) + name, solver_file) != path:
            options.root_folder = _beside(solver_file, options.root_folder)


def _beside(solver_file: str, path: str) -> str:
    return os.path.join(os.path.dirname(solver_file), os.fsdecode(path))
