"""Writes layers as a prototxt and a caffemodel that hold nothing of this package's own."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent

from caffe_facade.errors import ExportError
from caffe_facade.folding.rewriting import NewLayer
from caffe_facade.formats.blobs import blob_pieces, blobs_fit
from caffe_facade.formats.files import AnyPath, file_errors
from caffe_facade.formats.outline import Entry, outline
from caffe_facade.formats.prototxt import format_text, read_text
from caffe_facade.formats.unknown_fields import own_blocks
from caffe_facade.formats.wire import Pieces, as_field
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter
from caffe_facade.util.atomic_write import copy_permissions, partial_file, publish, settle


def prototxt(layers: Sequence[NewLayer], stated: NetParameter, model: AnyPath) -> bytes:
    """`stated` is the original in the form that its file has, whose inputs are written alike."""
    head, specs = NetParameter(name=stated.name or None), [layer.spec for layer in layers]
    if stated.input and (specs[0].name, specs[0].type) == ("input", "Input"):
        inputs = specs.pop(0)
        shapes = inputs.input_param.shape
        head.input.extend(inputs.top)
        if stated.input_dim and all(len(shape.dim) == 4 for shape in shapes):
            head.input_dim.extend(size for shape in shapes for size in shape.dim)
        else:
            head.input_shape.extend(shapes)
    text = read_text(model) if any(spec.own_options for spec in specs) else ""
    root = outline(text)
    blocks = (_layer_text(_as_stated(spec, stated), root, text) for spec in specs)
    return b"".join([format_text(head), *blocks])


def _as_stated(spec: LayerParameter, stated: NetParameter) -> LayerParameter:
    """A MemoryData layer has been read as an Input."""
    for memory in stated.layer:
        is_same = (memory.name, memory.top[:1]) == (spec.name, spec.top[:1])
        if (memory.type, spec.type) == ("MemoryData", "Input") and is_same:
            if len(shape := spec.input_param.shape[0].dim) == 4:
                spec = LayerParameter(name=spec.name, type=memory.type, top=memory.top)
                options = spec.memory_data_param
                options.batch_size, options.channels, options.height, options.width = shape
            break
    return spec


def _layer_text(spec: LayerParameter, root: Entry, text: str) -> bytes:
    plain = LayerParameter()
    plain.CopyFrom(spec)
    plain.ClearField("fork")
    plain.ClearField("own_options")
    # The schema has no place for a registered layer's blocks, so they are copied as text.
    entry = root.entry_of(spec) if spec.own_options else None
    blocks = own_blocks(entry) if entry else []
    if spec.own_options and not blocks:
        raise ExportError(
            f"Layer {spec.name!r} has its options as own_options, which no other program reads. "
            "Write them as a block whose name ends in _param."
        )
    for name in {block.name for block in blocks}.intersection(plain.DESCRIPTOR.fields_by_name):
        plain.ClearField(name)
    fields = format_text(plain).decode("ascii")
    copied = "".join(f"  {text[block.span]}\n" for block in blocks)
    return f"layer {{\n{indent(fields, '  ')}{copied}}}\n".encode("utf-8", "surrogateescape")


def caffemodel(layers: Sequence[NewLayer], name: str) -> Pieces:
    """It has no options, since each fork numbers those in its own way."""
    if not blobs_fit(array.size for layer in layers for array in layer.arrays):
        raise ExportError("The weights are over 2 GB, which no caffemodel can hold.")
    pieces: Pieces = [NetParameter(name=name).SerializeToString()]
    for layer in layers:
        spec = layer.spec
        bare = LayerParameter(name=spec.name, type=spec.type, bottom=spec.bottom, top=spec.top)
        fields: Pieces = [bare.SerializeToString()]
        for array in layer.arrays:
            fields += as_field(LayerParameter.BLOBS_FIELD_NUMBER, blob_pieces(array, None))
        pieces += as_field(NetParameter.LAYER_FIELD_NUMBER, fields)
    return pieces


@contextmanager
def staged(target: Path, content: Pieces) -> Iterator[Path]:
    """A hidden file beside the target. It is removed unless it has been published."""
    with file_errors("write", target), partial_file(_real(target)) as (path, stream):
        copy_permissions(target, path)
        stream.writelines(content)
        settle(stream)
        stream.close()
        yield path


def publish_both(drafts: Sequence[Path], targets: Sequence[Path]) -> None:
    """If the second cannot be put in place, the first is taken back."""
    first, second = map(_real, targets)
    with staged(first, []) as older:
        if had_one := first.exists():
            first.replace(older)
        try:
            publish(drafts[0], first)
            with file_errors("write", targets[1]):
                publish(drafts[1], second)
        except BaseException:
            if drafts[1].exists() and had_one:
                older.replace(first)
            elif drafts[1].exists():
                first.unlink(missing_ok=True)
            raise


def _real(path: Path) -> Path:
    """A link is followed, and not replaced."""
    return Path(os.path.realpath(path))
