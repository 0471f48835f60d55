"""What a layer carries from one pass to the next, as a solver state holds it."""

from collections.abc import Sequence

from caffe_facade import rng
from caffe_facade.layer_types.chances import Chances
from caffe_facade.proto.caffe_pb2 import SolverState

LayerMark = SolverState.LayerMark
AnyStream = rng.Stream | Chances


def mark_streams(streams: Sequence[AnyStream], mark: LayerMark) -> None:
    for stream in streams:
        name = stream.name.to_bytes((stream.name.bit_length() + 7) // 8)
        mark.stream.add(name=name, draws=stream.draws)


def resume_streams(streams: Sequence[AnyStream], mark: LayerMark) -> None:
    if len(streams) == len(mark.stream):  # Or the layer's options have changed since.
        for stream, saved in zip(streams, mark.stream, strict=True):
            stream.rename(int.from_bytes(saved.name), saved.draws)
