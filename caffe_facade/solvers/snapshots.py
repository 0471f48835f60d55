"""The pair of files from which a run resumes, in BVLC Caffe or here."""

import os
import tempfile

from caffe_facade import glog
from caffe_facade.errors import located
from caffe_facade.formats.files import AnyPath, file_errors
from caffe_facade.formats.states import State, read_state, write_state
from caffe_facade.net.graph import Graph
from caffe_facade.net.saving import save_weights, save_weights_hdf5
from caffe_facade.net.weights import load_weights
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.schedules import Schedule
from caffe_facade.solvers.updater import Updater


def snapshot_prefix(options: SolverParameter, source: str) -> str:
    if options.snapshot and not options.HasField("snapshot_prefix"):
        return os.path.splitext(source)[0]  # As in Caffe's master branch.
    return options.snapshot_prefix


class Snapshots:
    def __init__(
        self, options: SolverParameter, graph: Graph, updater: Updater, schedule: Schedule
    ) -> None:
        self._options, self._graph = options, graph
        self._history, self._schedule = updater.history, schedule

    def check_writable(self) -> None:
        """Fail before training rather than after it."""
        folder = os.path.dirname(self._options.snapshot_prefix) or os.curdir
        with file_errors("write snapshots to the folder", folder):
            tempfile.TemporaryFile(dir=folder).close()

    def save(self, iteration: int) -> None:
        self.check_writable()
        stem = f"{self._options.snapshot_prefix}_iter_{iteration}"
        as_hdf5 = self._options.snapshot_format == SolverParameter.HDF5
        kind, suffix = ("HDF5", ".h5") if as_hdf5 else ("binary proto", "")
        model_path, state_path = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
        glog.info(f"Snapshotting to {kind} file {model_path}")
        save_model = save_weights_hdf5 if as_hdf5 else save_weights
        save_model(self._graph, model_path, self._options.snapshot_diff)
        history = [tensor.peek() for tensor in self._history]
        glog.info(f"Snapshotting solver state to {kind} file {state_path}")
        write_state(state_path, State(iteration, self._schedule.step, model_path, history), as_hdf5)

    def restore(self, path: AnyPath) -> int:
        """Returns the iteration. Nothing changes unless both files fit."""
        state = read_state(path, [tensor.shape for tensor in self._history])
        if state.model_path is not None:
            with located(os.fsdecode(path)):
                load_weights(self._graph, state.model_path)
        for tensor, values in zip(self._history, state.history, strict=True):
            tensor.host()[...] = values
        self._schedule.step = state.schedule_step
        return state.iteration
