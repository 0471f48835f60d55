"""Finds the blobs that a layer's backward pass reads, but that a later layer overwrites in place.

Caffe takes the gradient from the overwritten values. Here the reader keeps a copy for itself.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.recorder import Recorder
from caffe_facade.errors import CaffeError
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.net.node import Node


def save_overwritten_blobs(nodes: Sequence[Node]) -> None:
    """Set each node's `saved`. The layers must be up to date with their shapes.

    It goes by storage, since a layer such as Flatten gives one memory a second name.
    """
    later_writers: dict[Storage, list[Node]] = defaultdict(list)
    branched = _in_branches(nodes)
    for node in reversed(nodes):
        tensors = {blob.values.storage: blob.values for blob in (*node.bottoms, *node.tops)}
        spoiled = {
            storage
            for storage in tensors
            if any(w in branched or not _is_harmless(w, node) for w in later_writers[storage])
        }
        if spoiled and node.layer.runs_backward and not node.layer.runs_user_code:
            spoiled &= _read_by_backward(node)
        needed = [tensors[s] for s in tensors if s in spoiled and _has_gradient(node)]
        node.saved = {t: node.saved.get(t) or SavedTensor(t, copies=True) for t in needed}
        for top in node.tops:
            if top in node.bottoms:
                later_writers[top.values.storage].append(node)


@contextmanager
def restored(saved: dict[Tensor, SavedTensor]) -> Iterator[None]:
    """For a backward pass on the host, which may hold views of the blobs themselves."""
    overwritten = {t: t.peek().copy() for t, copy in saved.items() if copy.has_shape_of_source}
    for tensor in overwritten:
        tensor.host()[...] = saved[tensor].peek()
    try:
        yield
    finally:
        for tensor, values in overwritten.items():
            tensor.host()[...] = values


def _in_branches(nodes: Sequence[Node]) -> set[Node]:
    """Those with a top whose memory a Split has given to other layers too.

    What Dropout zeroes there still has a gradient, from the other branches.
    """
    shared, found = set[Storage](), set[Node]()
    for node in nodes:
        storages = [top.values.storage for top in node.tops]
        if shared.intersection(storages):
            found.add(node)
        shared.update(storage for storage, count in Counter(storages).items() if count > 1)
    return found


def _is_harmless(writer: Node, reader: Node) -> bool:
    return writer.layer.keeps_signs and reader.layer.backward_reads_only_signs


def _has_gradient(node: Node) -> bool:
    return node.layer.runs_backward and any([*node.propagate_down, *node.layer.needs_param_grad])


def _read_by_backward(node: Node) -> set[Storage]:
    recorder = Recorder()
    with suppress(CaffeError):  # The real backward pass will raise it, if there is one.
        node.layer.backward(recorder, node.tops, node.propagate_down, node.bottoms)
    return {use.array.storage for op in recorder.ops for use in op.uses if use.reads}
