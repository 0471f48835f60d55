"""The pair of files from which a run resumes, in BVLC Caffe or here."""

import os
import tempfile
from collections.abc import Iterable, Sequence

from caffe_facade.errors import FileError, WeightsError, located
from caffe_facade.formats.blobs import blobs_fit
from caffe_facade.formats.files import AnyPath, file_errors, new_file
from caffe_facade.formats.solverstate import State, read_state, write_state
from caffe_facade.net.fork_choice import USUAL_FORKS
from caffe_facade.net.graph import Graph
from caffe_facade.net.saving import (
    fits_protobuf,
    require_hdf5_names,
    write_caffemodel,
    write_hdf5_weights,
)
from caffe_facade.net.weights import load_weights
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import LayerParameter, SolverParameter, SolverState
from caffe_facade.solvers.paths import snapshot_prefix
from caffe_facade.solvers.positions import RankMark
from caffe_facade.solvers.recovery import digest_of, find_state, find_weights, have_changed
from caffe_facade.solvers.schedules import Schedule
from caffe_facade.solvers.updater import Updater
from caffe_facade.util import glog
from caffe_facade.util.atomic_write import settle


class Snapshots:
    def __init__(
        self,
        options: SolverParameter,
        source: str,
        graph: Graph,
        updater: Updater,
        schedule: Schedule,
    ) -> None:
        self._options, self._source, self._graph = options, source, graph
        self._history, self._schedule = updater.history, schedule
        self._has_warned = False

    def check_writable(self) -> None:
        """Fail before training rather than after it."""
        folder = os.path.dirname(self._prefix) or os.curdir
        with file_errors("write snapshots to the folder", folder):
            tempfile.TemporaryFile(dir=folder).close()
        if self._needs_hdf5(0):
            require_hdf5_names(self._graph)

    def save(self, iteration: int, positions: Sequence[RankMark], outer: list[HostArray]) -> None:
        """Both files are whole before either is named, as they may replace an earlier pair.

        The state is named second, so that there is never one without its weights.
        """
        self.check_writable()
        extras, with_diffs = SolverState.Extras(rank=positions), self._options.snapshot_diff
        for node in filter(lambda node: node.spec.fork, self._graph.nodes):
            extras.forked.add(name=node.name, fork=node.spec.fork)
        extra_bytes = extras.ByteSize() + sum(values.nbytes + 2**8 for values in outer)
        stem, as_hdf5 = f"{self._prefix}_iter_{iteration}", self._needs_hdf5(extra_bytes)
        kind, suffix = ("HDF5", ".h5") if as_hdf5 else ("binary proto", "")
        model_path, state_path = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
        glog.info(f"Snapshotting to {kind} file {model_path}")
        with new_file(state_path) as state_file, new_file(model_path) as model_file:
            if as_hdf5:
                write_hdf5_weights(self._graph, model_file, model_path, with_diffs)
            else:
                write_caffemodel(self._graph, model_file, with_diffs)
            extras.learned_net_sha256 = digest_of(model_file)
            history = [tensor.peek() for tensor in self._history]
            step, plateau = self._schedule.step, self._schedule.plateau
            state = State(iteration, step, model_path, history, extras, outer, plateau)
            with file_errors("write", state_path):
                write_state(state_file, state_path, state, as_hdf5)
                settle(state_file)
        # Tools such as DIGITS look for the files as soon as they see this line.
        glog.info(f"Snapshotting solver state to {kind} file {state_path}")

    def restore(self, name: AnyPath) -> State:
        """Loads the weights, the history and the schedule, if both files fit."""
        if (path := find_state(os.fsdecode(name), self._options, self._source)) is None:
            raise FileError(f"There is no snapshot {self._prefix}_iter_N.solverstate yet.")
        outer_shapes = [parameter.blob.shape for parameter in self._graph.parameters.learnable] * 2
        try:
            state = read_state(path, [tensor.shape for tensor in self._history], outer_shapes)
        except WeightsError:  # A forgotten fork may be why the history does not fit.
            self._check_forks(read_state(path, None).extras.forked, path)
            raise
        self._check_forks(state.extras.forked, path)
        if (weights := find_weights(path, state)) is not None:
            with located(path):
                if have_changed(weights, state):
                    glog.warning(f"{weights} has changed since {path} was written with it.")
                load_weights(self._graph, weights)
        for tensor, values in zip(self._history, state.history, strict=True):
            tensor.host()[...] = values
        self._schedule.step, self._schedule.plateau = state.schedule_step, state.plateau
        return state

    def _check_forks(self, saved: Iterable[LayerParameter], path: str) -> None:
        """A fork may have been stated, or guessed from its weights, only in the first run."""
        now = {node.name: node.spec.fork for node in self._graph.nodes}
        for layer in saved:
            fork = now.get(layer.name, layer.fork)
            was = f"{path}: layer {layer.name!r} was trained as in the fork {layer.fork!r}"
            if not fork and layer.fork not in USUAL_FORKS:
                raise WeightsError(
                    f"{was}, and would now have another meaning. Give -fork {layer.fork} again, or "
                    f'fork="{layer.fork}". To change the meaning, give -fork bvlc.'
                )
            if fork and fork != layer.fork:
                glog.warning(f"{was}, and goes on as in {fork!r}.")

    @property
    def _prefix(self) -> str:
        return snapshot_prefix(self._options, self._source)

    def _needs_hdf5(self, extra_bytes: int) -> bool:
        """For both files or neither, as Caffe reads the weights in the format of the state."""
        if self._options.snapshot_format == SolverParameter.HDF5:
            return True
        state_fits = blobs_fit([tensor.count for tensor in self._history], extra_bytes + 2**12)
        if state_fits and fits_protobuf(self._graph, self._options.snapshot_diff):
            return False
        if not self._has_warned:
            glog.warning(
                "Snapshots would pass protobuf's limit of 2 GB, and so will be HDF5 files."
            )
        self._has_warned = True
        return True
