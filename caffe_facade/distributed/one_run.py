"""Refuses ranks that were meant as separate runs, such as a sweep under one mpiexec."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence

from caffe_facade.distributed.comm.group import Group
from caffe_facade.errors import UsageError
from caffe_facade.net.graph import Graph
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.paths import snapshot_prefix

_OF_THE_MACHINE = "solver_mode", "device_id", "device_ids"
_FOR_RANK_0 = "weights", "-snapshot", "snapshot path"  # The others may lack these.


def require_one_solver(comm: Group, options: SolverParameter, source: str, snapshot: str) -> None:
    own = {f.name: str(value) for f, value in options.ListFields() if f.name not in _OF_THE_MACHINE}
    if snapshot:
        own["-snapshot"] = snapshot
    if comm.machine == comm.bcast_obj(comm.machine):  # Where one text may name two places.
        own["snapshot path"] = os.path.realpath(snapshot_prefix(options, source))
    first, *others = comm.allgather_obj(own)
    defaults = {name: first[name] for name in _FOR_RANK_0 if name in first}
    _require_same("solvers", [first, *(defaults | theirs for theirs in others)])


def require_one_net(comm: Group, graph: Graph | None) -> None:
    """Servers have none. Layers that read data may differ, as hosts may keep it elsewhere."""
    nodes = [node for node in graph.nodes if node.bottoms] if graph else []
    own = {f"layer {n.name!r}": hashlib.sha256(n.spec.SerializeToString()).digest() for n in nodes}
    nets = comm.allgather_obj(own if graph else None)
    _require_same("nets", [layers for layers in nets if layers is not None])


def _require_same(what: str, settings: Sequence[Mapping[str, Hashable]]) -> None:
    for rank, theirs in enumerate(settings):
        if differing := sorted({name for name, _ in settings[0].items() ^ theirs.items()}):
            raise UsageError(
                f"The {what} of ranks 0 and {rank} differ in {', '.join(differing[:5])}. Ranks "
                "train one model together. For separate runs, give -independent."
            )
