"""Solver state files, in binary protobuf form and in HDF5."""

import os
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from caffe_facade.errors import WeightsError, located
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import blob_pieces, read_data, read_data_as
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.formats.sniff import Kind
from caffe_facade.formats.wire import as_field
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import BlobProto, SolverState

_NOT_A_STATE = "it is not a solver state. A caffemodel is loaded as weights."
_BAD_EXTRAS = "its record of the data positions and the random streams is damaged."
_MAX_COUNTED = 2**60  # Leaves room to count on in 64 bits.


class Plateau(NamedTuple):
    """What lr_policy "plateau" has seen. The fields have their names in SSD's files."""

    minimum_loss: float = SolverState().minimum_loss
    iter_last_event: int = 0  # When that loss was seen, or the rate was lowered after it.


class State(NamedTuple):
    iteration: int
    schedule_step: int
    model_path: str | None
    history: list[HostArray]
    extras: SolverState.Extras  # Empty in BVLC Caffe's files.
    outer: list[HostArray]  # The state of model averaging's outer step, if the run takes one.
    plateau: Plateau


def write_state(stream: BinaryIO, name: str, state: State, as_hdf5: bool) -> None:
    if as_hdf5:
        with hdf5.writing_hdf5(stream, "w", name) as file:
            file["iter"] = np.array([state.iteration], np.int32)
            file["current_step"] = np.array([state.schedule_step], np.int32)
            if state.plateau != Plateau():
                file["minimum_loss"] = np.array([state.plateau.minimum_loss], np.float32)
                file["iter_last_event"] = np.array([state.plateau.iter_last_event], np.int32)
            if state.model_path is not None:
                hdf5.write_string(file, "learned_net", state.model_path)
            history = file.create_group("history")
            for index, values in enumerate(state.history):
                history[str(index)] = values
            for index, values in enumerate(state.outer):
                file[f"outer/{index}"] = values
            file["extras"] = np.frombuffer(state.extras.SerializeToString(), np.uint8)
        return
    head = SolverState(
        iter=state.iteration,
        learned_net=state.model_path,
        current_step=state.schedule_step,
        extras=state.extras,
    )
    if state.plateau != Plateau():
        head.minimum_loss, head.iter_last_event = state.plateau
    stream.write(head.SerializeToString())
    for values in state.outer:
        stream.writelines(as_field(SolverState.OUTER_FIELD_NUMBER, blob_pieces(values)))
    for values in state.history:  # Last, as their count shows a cut that falls between fields.
        stream.writelines(as_field(SolverState.HISTORY_FIELD_NUMBER, blob_pieces(values)))


def read_state(
    path: AnyPath, shapes: Sequence[Shape] | None, outer_shapes: Sequence[Shape] = ()
) -> State:
    """`shapes` are those that the history must have, or None to leave it out.

    The outer step's state is left out unless `outer_shapes` are given. The format is told from the
    content.
    """
    if hdf5.is_hdf5(path):
        with hdf5.open_hdf5(path, holding=Kind.STATE) as file:
            return _from_hdf5(file, shapes, outer_shapes)
    saved = read_binary_message(path, SolverState, "a solver state", WeightsError)
    with located(os.fsdecode(path)):
        return _from_message(saved, shapes, outer_shapes)


def _from_message(
    saved: SolverState, shapes: Sequence[Shape] | None, outer_shapes: Sequence[Shape]
) -> State:
    if not saved.HasField("iter") or min(saved.iter, saved.current_step) < 0:
        raise WeightsError(_NOT_A_STATE)
    history = _read_blobs("history", saved.history, shapes, _blob_in_message)
    outer = _read_blobs(
        "outer", saved.outer, (saved.outer and outer_shapes) or None, _blob_in_message
    )
    model_path = os.fsdecode(saved.learned_net) if saved.HasField("learned_net") else None
    extras = _parse_extras(saved.extras.SerializeToString())  # A copy lets the history go.
    plateau = Plateau(saved.minimum_loss, saved.iter_last_event)
    return State(saved.iter, saved.current_step, model_path, history, extras, outer, plateau)


def _from_hdf5(
    file: hdf5.Group, shapes: Sequence[Shape] | None, outer_shapes: Sequence[Shape]
) -> State:
    if not hdf5.is_group(file.get("history")):
        raise WeightsError(_NOT_A_STATE)
    iteration, step = _read_count(file, "iter"), _read_count(file, "current_step")
    history, outer = _read_blobs("history", file["history"], shapes, _blob_in_group), []
    if hdf5.is_group(file.get("outer")):
        outer = _read_blobs("outer", file["outer"], outer_shapes or None, _blob_in_group)
    model_path = hdf5.read_string(file, "learned_net") if "learned_net" in file else None
    extras = hdf5.read_stored(file, "extras").tobytes() if "extras" in file else b""
    return State(iteration, step, model_path, history, _parse_extras(extras), outer, _plateau(file))


def _plateau(file: hdf5.Group) -> Plateau:
    if "minimum_loss" not in file:
        return Plateau()
    if (loss := hdf5.read_stored(file, "minimum_loss")).size != 1:
        raise WeightsError(f"its minimum_loss is {loss}, but must be one number.")
    return Plateau(float(loss.item()), _read_count(file, "iter_last_event"))


def _parse_extras(content: bytes) -> SolverState.Extras:
    """Checks all that could make resuming fail halfway."""
    try:
        extras = SolverState.Extras.FromString(content)
    except DecodeError:
        raise WeightsError(_BAD_EXTRAS) from None
    for rank in extras.rank:
        if len(rank.loss) != len(rank.loss_batches) or 0 in rank.loss_batches:
            raise WeightsError(_BAD_EXTRAS)
        for layer in (layer for net in rank.net for layer in net.layer):
            counts = layer.batches * layer.records_per_batch, layer.files, layer.row
            if max(*counts, *(stream.draws for stream in layer.stream)) > _MAX_COUNTED:
                raise WeightsError(_BAD_EXTRAS)
            for carried in layer.carried:
                with located(f"the state of layer {layer.name!r}"):
                    read_data(carried)
    return extras


def _read_count(file: hdf5.Group, name: str) -> int:
    values = hdf5.read_stored(file, name)
    if values.size != 1 or not 0 <= values.item() < 2**31:
        raise WeightsError(f"its {name} is {values}, but must be one count.")
    return int(values.item())


def _read_blobs(
    role: str,
    saved: Any,
    shapes: Sequence[Shape] | None,
    read: Callable[[Any, int, Shape], HostArray],
) -> list[HostArray]:
    if shapes is not None and (count := len(saved)) != (needed := len(shapes)):
        raise WeightsError(f"it has {count} {role} blobs, but this solver and net need {needed}.")
    blobs = []
    for index, shape in enumerate(shapes or ()):
        with located(f"{role} blob {index}"):
            blobs.append(read(saved, index, shape))
    return blobs


def _blob_in_message(blobs: Sequence[BlobProto], index: int, shape: Shape) -> HostArray:
    return read_data_as(blobs[index], shape)


def _blob_in_group(group: hdf5.Group, index: int, shape: Shape) -> HostArray:
    return hdf5.read_blob(group, str(index), shape)
