"""The pair of files from which a run resumes, in BVLC Caffe or here."""

import os
import tempfile

from caffe_facade import glog
from caffe_facade.errors import DefinitionError, WeightsError, located
from caffe_facade.formats.blobs import read_data_as, write_blob
from caffe_facade.formats.files import AnyPath, file_errors, read_binary_message, write_bytes
from caffe_facade.net.graph import Graph
from caffe_facade.net.weights import load_weights, save_weights
from caffe_facade.proto.caffe_pb2 import SolverParameter, SolverState
from caffe_facade.solvers.schedules import Schedule
from caffe_facade.solvers.updater import Updater


class Snapshots:
    def __init__(
        self, options: SolverParameter, graph: Graph, updater: Updater, schedule: Schedule
    ) -> None:
        self._options, self._graph = options, graph
        self._history, self._schedule = updater.history, schedule

    def check_writable(self) -> None:
        """Fail before training rather than after it."""
        if self._options.snapshot_format != SolverParameter.BINARYPROTO:
            raise DefinitionError("this version writes only `snapshot_format: BINARYPROTO`.")
        folder = os.path.dirname(self._options.snapshot_prefix) or os.curdir
        with file_errors("write snapshots to the folder", folder):
            tempfile.TemporaryFile(dir=folder).close()

    def save(self, iteration: int) -> None:
        self.check_writable()
        stem = f"{self._options.snapshot_prefix}_iter_{iteration}"
        model_path, state_path = f"{stem}.caffemodel", f"{stem}.solverstate"
        glog.info(f"Snapshotting to binary proto file {model_path}")
        save_weights(self._graph, model_path, self._options.snapshot_diff)
        state = SolverState(
            iter=iteration, learned_net=model_path, current_step=self._schedule.step
        )
        for tensor in self._history:
            write_blob(state.history.add(), tensor.peek())
        glog.info(f"Snapshotting solver state to binary proto file {state_path}")
        write_bytes(state_path, state.SerializeToString())

    def restore(self, path: AnyPath) -> int:
        """Returns the iteration. Nothing changes unless both files fit."""
        state = read_binary_message(path, SolverState, "a solver state", WeightsError)
        with located(os.fsdecode(path)):
            if not state.HasField("iter") or min(state.iter, state.current_step) < 0:
                raise WeightsError("it is not a solver state. A caffemodel is loaded as weights.")
            if len(state.history) != len(self._history):
                raise WeightsError(
                    f"it has {len(state.history)} history blobs, but this solver and net need "
                    f"{len(self._history)}."
                )
            history = []
            for index, tensor in enumerate(self._history):
                with located(f"history blob {index}"):
                    history.append(read_data_as(state.history[index], tensor.shape))
            if state.HasField("learned_net"):
                load_weights(self._graph, state.learned_net)
        for tensor, values in zip(self._history, history, strict=True):
            tensor.host()[...] = values
        self._schedule.step = state.current_step
        return state.iter
