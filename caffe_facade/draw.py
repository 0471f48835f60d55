"""Draws a net's definition with Graphviz. Needs the extra `draw`."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from typing import Any

from caffe_facade.errors import UsageError
from caffe_facade.formats.definitions import upgrade_net
from caffe_facade.formats.files import AnyPath, write_bytes
from caffe_facade.formats.names import printable
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, Phase, PoolingParameter
from caffe_facade.util import glog

LAYER_STYLE_DEFAULT = {"shape": "box", "style": "filled,rounded", "fillcolor": "#C9DCF5"}
NEURON_LAYER_STYLE = {**LAYER_STYLE_DEFAULT, "fillcolor": "#D3EDCB"}  # Layers that work in place.
BLOB_STYLE = {"shape": "octagon", "style": "filled", "fillcolor": "#EDEDED"}

_CONVOLUTIONS = ("Convolution", "Deconvolution")
_LINEAR = (*_CONVOLUTIONS, "InnerProduct")
_COLOURS = {
    **dict.fromkeys(_CONVOLUTIONS, "#F8C1B8"),
    "Pooling": "#FCE0A8",
    "InnerProduct": "#DFCBF2",
}
_DIRECTIONS = ("LR", "RL", "TB", "BT")
_SOURCE_FORMATS = ("dot", "gv", "raw")
_INK = {"fontname": "Helvetica", "color": "#555555"}


def draw_net_to_file(
    caffe_net: NetParameter,
    filename: AnyPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write a picture in the format that the file's extension names. See `draw_net`."""
    extension = os.path.splitext(os.fsdecode(filename))[1][1:].lower()
    if not extension:
        raise UsageError(f"{os.fsdecode(filename)} needs an extension, such as .png, .svg or .dot.")
    write_bytes(filename, draw_net(caffe_net, rankdir, extension, phase, display_lrm))


def draw_net(
    caffe_net: NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """A picture in any format of Graphviz's. `dot`, `gv` and `raw` are its source text."""
    graph = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm)
    source: bytes = graph.to_string().encode()
    if ext in _SOURCE_FORMATS:
        return source
    program = shutil.which("dot")
    if program is None:
        raise UsageError(
            f"Drawing a .{ext} file needs Graphviz's `dot` program, which is not on PATH. Install "
            "Graphviz (`apt install graphviz`, `brew install graphviz` or `conda install "
            "graphviz`), or write a .dot file, which needs no program."
        )
    result = subprocess.run([program, f"-T{ext}"], input=source, capture_output=True)
    complaint = result.stderr.decode(errors="replace").strip()
    if result.returncode:
        raise UsageError(f"Graphviz cannot draw the format {ext!r}: {complaint}")
    for line in filter(None, complaint.splitlines()):  # Such as that a deep net was shrunk to fit.
        glog.warning(f"Graphviz: {line}")
    return result.stdout


def get_pydot_graph(
    caffe_net: NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """The net as a `pydot.Dot`, flowing in the direction `rankdir`: LR, RL, TB or BT.

    Without a `phase` it shows every layer. `display_lrm` adds learning rate multipliers.
    A blob that is named after its one layer is drawn as a plain arrow.
    """
    try:
        import pydot
    except ImportError:
        raise UsageError("Drawing needs pydot: pip install 'caffe_facade[draw]'") from None
    if rankdir not in _DIRECTIONS:
        raise UsageError(f"rankdir is one of {', '.join(_DIRECTIONS)}, not {rankdir!r}.")
    net = NetParameter()
    net.CopyFrom(caffe_net)
    upgrade_net(net)
    layers = [layer for layer in net.layer if phase is None or _may_run(layer, phase)]
    makers = Counter(top for layer in layers for top in layer.top if top not in layer.bottom)

    graph = pydot.Dot(_quoted(net.name or "Net"), graph_type="digraph", rankdir=rankdir)
    graph.set("ranksep", "0.3")
    latest: dict[str, tuple[str, str]] = {}  # The node and the label that a blob's arrows leave.

    def add_node(name: str, label: str, style: dict[str, str]) -> None:
        graph.add_node(pydot.Node(name, label=label, fontsize=11, **_INK | style))

    def add_arrow(start: str, label: str, end: str) -> None:
        label = _quoted(f" {label} " if label else "")
        graph.add_edge(pydot.Edge(start, end, label=label, fontsize=10, arrowsize=0.7, **_INK))

    def add_blob(blob: str) -> None:
        latest[blob] = (f"blob{len(latest)}", "")
        add_node(latest[blob][0], _quoted(blob), BLOB_STYLE)

    first_nodes: dict[str, str] = {}
    for number, layer in enumerate(layers):
        node, style = f"layer{number}", NEURON_LAYER_STYLE
        if not layer.top or layer.top != layer.bottom:
            style = LAYER_STYLE_DEFAULT | {"fillcolor": choose_color_by_layertype(layer.type)}
        add_node(node, get_layer_label(layer, rankdir, display_lrm), style)
        for bottom in layer.bottom:
            if bottom not in latest:
                add_blob(bottom)
            add_arrow(*latest[bottom], node)
        label = get_edge_label(layer).strip('"') if label_edges else ""
        for top in layer.top:
            if top in layer.bottom or (layer.top == [layer.name] and makers[top] == 1):
                latest[top] = (node, label)
                continue
            if top not in latest:
                add_blob(top)
            add_arrow(node, label, first_nodes.setdefault(top, latest[top][0]))
    return graph


def _may_run(layer: LayerParameter, phase: int) -> bool:
    """Whether some level and stage of this phase has the layer."""
    if layer.include and layer.exclude:
        raise UsageError(f"layer {layer.name!r}: give include or exclude rules, not both.")
    if layer.include:
        return any(rule.phase == phase or not rule.HasField("phase") for rule in layer.include)
    conditions = ([(key.name, value) for key, value in r.ListFields()] for r in layer.exclude)
    return [("phase", phase)] not in conditions


def get_layer_label(layer: LayerParameter, rankdir: str, display_lrm: bool = False) -> str:
    """A layer's name, type and window, quoted for Graphviz."""
    kind = layer.type
    if kind == "Pooling":
        kind += f" {get_pooling_types_dict()[layer.pooling_param.pool]}"
    details = _window(layer)
    if display_lrm and layer.type in _LINEAR and any(rates := get_layer_lr_mult(layer)):
        details.append(f"lr mult: {rates[0]:g}, {rates[1]:g}")
    phases = {Phase.Name(rule.phase) for rule in layer.include if rule.HasField("phase")}
    if len(phases) == 1:
        details.append(phases.pop())
    details += dict.fromkeys(f"stage: {stage}" for rule in layer.include for stage in rule.stage)
    if details and rankdir in ("TB", "BT"):  # There, width is cheaper than height.
        details = [", ".join(details)]
    return _quoted("\n".join([layer.name, f"({kind})", *details]))


def _window(layer: LayerParameter) -> list[str]:
    if layer.type not in (*_CONVOLUTIONS, "Pooling"):
        return []
    if layer.pooling_param.global_pooling:
        return ["global"]
    options = layer.pooling_param if layer.type == "Pooling" else layer.convolution_param
    given = {field.name: value for field, value in options.ListFields()}
    lines = []
    for name in ("kernel_size", "stride", "pad", "dilation", "group"):
        stem = name.removesuffix("_size")
        sizes = given.get(name, [given.get(f"{stem}_h", 0), given.get(f"{stem}_w", 0)])
        sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
        if any(sizes):
            lines.append(f"{name.replace('_', ' ')}: {'x'.join(map(str, sizes))}")
    return lines


def get_edge_label(layer: LayerParameter) -> str:
    """What is written on the arrows that leave a layer: its batch size or its outputs."""
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    if layer.type == "InnerProduct":
        return str(layer.inner_product_param.num_output)
    return str(layer.convolution_param.num_output) if layer.type in _CONVOLUTIONS else '""'


def get_layer_lr_mult(layer: LayerParameter) -> tuple[float, float]:
    """The multipliers of the weights and the bias of a convolution or an inner product."""
    if layer.type not in _LINEAR or len(layer.param) > 2:
        raise UsageError(f"layer {layer.name!r} ({layer.type}) has no weights and bias.")
    weights, bias, *_ = *(param.lr_mult for param in layer.param), 1.0, 1.0
    return weights, bias


def get_pooling_types_dict() -> dict[int, str]:
    """The name of each pooling method, by its number."""
    return {number: name for name, number in PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    """The fill colour of a layer that does not work in place."""
    return _COLOURS.get(layertype, LAYER_STYLE_DEFAULT["fillcolor"])


def _quoted(text: str) -> str:
    """Graphviz reads HTML's entities even in a plain string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    lines = (printable(line).translate(escapes) for line in text.split("\n"))
    return '"' + "\\n".join(lines) + '"'
