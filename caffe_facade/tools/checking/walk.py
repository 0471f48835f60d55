"""Builds a net's layers one at a time, so that a faulty one does not hide the faults of the rest.

A layer that cannot be built leaves its tops without shapes, and the layers that need those get
only the checks that need none.
"""

from collections.abc import Mapping, Sequence

from caffe_facade.blob import Blob
from caffe_facade.errors import CaffeError, DefinitionError, FileError
from caffe_facade.formats.definitions import UNKNOWN_SHAPE, input_layer
from caffe_facade.formats.names import suggestion
from caffe_facade.layer_types.registry import class_for, unsupported
from caffe_facade.layer_types.routing import Crop
from caffe_facade.net.alignment import align_crops
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.parameters import ParameterTable
from caffe_facade.net.rewrite import with_splits
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter
from caffe_facade.tools.checking.findings import Findings, Severity
from caffe_facade.tools.checking.saved import SavedWeights
from caffe_facade.tools.checking.stated_shapes import stated_shapes, with_labels

_SOURCE = "<check>"
_CROPS = "Crop", "AutoCrop"
# They have no size in common, so that a message which quotes a size differs for each.
_MADE_UP_SHAPES = (2, 4, 6, 6), (3, 5, 7, 7, 7), (1, 8, 9), (10, 11)
# Stand-ins for a blob that nothing makes. An error has already named it.
_MISSING = "<missing>"


class Walk:
    def __init__(self, findings: Findings, saved: SavedWeights, given: Mapping[str, Shape]) -> None:
        self._findings, self._saved, self._given = findings, saved, dict(given)
        self._shapes: dict[str, Shape | None] = {}
        self._parameters = ParameterTable()
        self._layers: list[LayerParameter] = []
        self._traces_crops = False
        self._built: list[Node] = []  # Kept only if there are crops, as they hold their weights.

    def run(self, layers: Sequence[LayerParameter]) -> None:
        first = next((layer.top[0] for layer in layers if layer.top and not layer.bottom), "")
        if "" in self._given:
            self._given[first] = self._given.pop("")
        self._layers = self._with_missing_bottoms(layers)
        needed = {bottom for layer in layers for bottom in layer.bottom}
        causes = []
        self._traces_crops = any(layer.type in _CROPS for layer in layers)
        for spec in with_splits(self._layers):
            has_bottoms = all(self._shapes[bottom] is not None for bottom in spec.bottom)
            shapes = self._check(spec, has_bottoms) if spec.type != _MISSING else []
            for position, top in enumerate(spec.top):
                # A layer that works in place seldom changes the shape.
                shape = shapes[position] if position < len(shapes) else self._shapes.get(top)
                self._shapes[top] = shape if shapes and spec.bottom else self._given.get(top, shape)
                if has_bottoms and self._shapes[top] is None:
                    causes.append(top)
        self._align_crops()
        if causes := [top for top in dict.fromkeys(causes) if top in needed]:
            self._findings.add(
                "note",
                f"the shapes that follow from {', '.join(map(repr, causes))} are unchecked. "
                f"To supply one, add -shape {causes[0]}=N,C,H,W.",
            )

    def _with_missing_bottoms(self, layers: Sequence[LayerParameter]) -> list[LayerParameter]:
        made: set[str] = set()
        whole = []
        for layer in layers:
            for bottom in layer.bottom:
                if bottom not in made:
                    hint = suggestion(bottom, made)
                    message = f"no earlier layer makes its bottom {bottom!r}. {hint}".rstrip()
                    self._report("error", message, layer)
                    whole.append(LayerParameter(type=_MISSING, top=[bottom]))
                    made.add(bottom)
            made.update(layer.top)
            whole.append(layer)
        return whole

    def _check(self, spec: LayerParameter, has_bottoms: bool) -> list[Shape]:
        """Returns the shapes of the tops, as far as they are known."""
        is_known = self._check_support(spec)
        reads_data = not spec.bottom and spec.type not in ("Input", "DummyData", "Parameter")
        if reads_data and spec.top and spec.top[0] in self._given:
            return with_labels(spec, self._given[spec.top[0]])
        if [tuple(shape.dim) for shape in spec.input_param.shape] == [UNKNOWN_SHAPE]:
            shapes = [self._given.get(top, UNKNOWN_SHAPE) for top in spec.top]
            spec = input_layer(spec.name, spec.top, shapes)
        # Building an HDF5Output layer would claim its file.
        node = self._build(spec) if is_known and has_bottoms and spec.type != "HDF5Output" else None
        if node:
            self._saved.compare(node, self._shared_params(node))
            for name, top in zip(spec.top, node.tops, strict=False):
                if name in self._given and not spec.bottom:
                    top.reshape(*self._given[name])
            if self._traces_crops:
                self._built.append(node)
            return [top.shape for top in node.tops]
        if is_known and not has_bottoms:
            self._check_without_shapes(spec)
        self._saved.compare_unbuilt(spec)
        return (
            stated_shapes(spec, self._channels_of_weights(spec.top[0]))
            if reads_data and spec.top
            else []
        )

    def _align_crops(self) -> None:
        """Join the layers that were built apart, so that a crop can be traced as in a real net."""
        latest: dict[str, Blob] = {}
        nodes = []
        for node in self._built:
            unmade = {
                n: b for n, b in zip(node.spec.bottom, node.bottoms, strict=True) if n not in latest
            }
            if unmade:  # Their layer could not be built.
                shapes = {name: blob.shape for name, blob in unmade.items()}
                nodes.append(_built(input_layer("", shapes, shapes.values()), {}))
                latest.update(zip(shapes, nodes[-1].tops, strict=True))
            if isinstance(node.layer, Crop) and node.layer.aligns_itself:
                node.layer.offsets = []  # Alone, it found zeros.
            node.bottoms = [latest[name] for name in node.spec.bottom]
            latest.update(zip(node.top_names, node.tops, strict=True))
            nodes.append(node)
        try:
            align_crops(nodes, lambda crop, text: self._report("warning", f"it {text}", crop.spec))
        except CaffeError as error:
            self._findings.add("error", str(error))

    def _check_support(self, spec: LayerParameter) -> bool:
        """Refused fields are removed, so that the rest can be checked."""
        for refusal in list(unsupported(spec)):
            if refusal.path == ("type",):
                if spec.type or not self._has_unknown_v1_type(spec):
                    self._report("error", str(refusal), spec, refusal.path)
                return False
            self._report("error", str(refusal), spec, refusal.path)
            group, field = refusal.path
            getattr(spec, group).ClearField(field)
        return True

    def _has_unknown_v1_type(self, spec: LayerParameter) -> bool:
        """That has been reported as the file was read, and has left the layer with no type."""
        entries = self._findings.outline.find("layers")
        return any(entry.layer_name == spec.name and entry.find("type") for entry in entries)

    def _check_without_shapes(self, spec: LayerParameter) -> None:
        """Build it on made-up bottoms. An error is its own if bottoms of two ranks bring it on."""
        if (kind := class_for(spec)) and kind.runs_user_code:
            return
        group, causes = max(spec.convolution_param.group, 1), list[str]()
        blobs = [name for name in (*spec.bottom, *spec.top) if name in self._shapes]
        for items, channels, *sizes in _MADE_UP_SHAPES:
            try:
                _built(spec, dict.fromkeys(blobs, (items, channels * group, *sizes)))
                return
            except DefinitionError as error:
                causes.append(_cause(error, spec))
            except CaffeError:
                if not causes:
                    return
        if causes.count(causes[0]) > 1:
            self._report("error", causes[0], spec)

    def _build(self, spec: LayerParameter) -> Node | None:
        known = {
            name: shape
            for name in (*spec.bottom, *spec.top)
            if name in self._shapes and (shape := self._shapes[name]) is not None
        }
        try:
            return _built(spec, known)
        except Exception as error:
            is_ours = isinstance(error, CaffeError)
            if not (is_ours or ((kind := class_for(spec)) and kind.runs_user_code)):
                raise
            # A Python layer may fail in any way for want of its data.
            is_absent = not is_ours or isinstance(error, FileError | ImportError)
            cause = _cause(error, spec) if is_ours else f"its own code raised {error!r}."
            self._report("note" if is_absent else "error", cause, spec)
            return None

    def _shared_params(self, node: Node) -> set[int]:
        # Only the layers that may share are kept, so that the others' weights are freed.
        if not any(entry.name for entry in node.spec.param):
            return set()
        try:
            with in_layer(node.spec):
                self._parameters.add_layer(node)
        except CaffeError as error:
            self._findings.add_at("error", str(error), node.spec)
        uses = (use for parameter in self._parameters.learnable for use in parameter.uses[1:])
        return {index for user, index in uses if user is node}

    def _channels_of_weights(self, top: str) -> int | None:
        readers = (layer for layer in self._layers if top in layer.bottom)
        first = next((layer for layer in readers if layer.type == "Convolution"), None)
        return self._saved.input_channels(first) if first else None

    def _report(
        self, severity: Severity, message: str, spec: LayerParameter, path: Sequence[str] = ()
    ) -> None:
        self._findings.add_at(severity, f"layer {spec.name!r} ({spec.type}): {message}", spec, path)


def _built(spec: LayerParameter, blobs: Mapping[str, Shape]) -> Node:
    """The layer alone, after inputs of these shapes."""
    net = NetParameter()
    if blobs:
        net.layer.append(input_layer("", blobs, blobs.values()))
    layer = net.layer.add()
    layer.CopyFrom(spec)
    layer.ClearField("include")
    layer.ClearField("exclude")
    return Graph(net, _SOURCE).nodes[-1]


def _cause(error: Exception, spec: LayerParameter) -> str:
    return str(error).removeprefix(f"{_SOURCE}: layer {spec.name!r} ({spec.type}): ")
