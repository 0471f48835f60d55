"""Layers that users write in Python, on NumPy arrays."""

import importlib
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any, Self, TypeVar

from caffe_facade import user_code
from caffe_facade.blob.lists import BlobVec
from caffe_facade.errors import DefinitionError, UsageError, located
from caffe_facade.formats.blobs import read_data
from caffe_facade.formats.own_options import options_of
from caffe_facade.layer_types import registry
from caffe_facade.layer_types.base import Blobs, HostLayer
from caffe_facade.ops.protocol import Device
from caffe_facade.proto.caffe_pb2 import LayerParameter, Phase
from caffe_facade.util.fork_safety import cached_property

_BVLC_TYPES = """
    AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Clip Concat ContrastiveLoss Convolution
    Crop Data Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter Flatten
    HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct Input LRN LSTM LSTMUnit
    Log MVN MemoryData MultinomialLogisticLoss PReLU Parameter Pooling Power Python RNN ReLU
    Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax
    SoftmaxWithLoss Split Swish TanH Threshold Tile Triu WindowData""".split()  # noqa: SIM905


class _Phase(int):
    """Scripts written for different forks compare a phase with 0, or its `str` with "TRAIN"."""

    def __str__(self) -> str:
        return str(Phase.Name(self))


class Layer:
    """The base class of Python layers. The object in `net.layers` is the user's own.

    Before `setup`, it is given `param_str`, `phase`, and `layer_param`, its whole definition.
    """

    blobs: BlobVec
    layer_param: LayerParameter
    param_str: str
    phase: int
    _caffe_spec = LayerParameter(type="Python")  # Apart from layer_param, a name that layers reuse.

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # Not in __init__, which subclasses override without calling it.
        layer = super().__new__(cls)
        layer.blobs, layer.layer_param = BlobVec(), LayerParameter(type="Python")
        return layer

    def __init__(self, layer_param: LayerParameter | None = None) -> None:
        pass

    @property
    def type(self) -> str:
        """The type that the definition gives."""
        return self._caffe_spec.type

    @cached_property
    def options(self) -> dict[str, Any]:
        """Its `*_param` blocks that BVLC Caffe does not have, by name, as nested dictionaries.

        Values are numbers, booleans and strings. A field that is given more than once is a list.
        """
        return options_of(self._caffe_spec)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Called once: read `options` or `param_str`, and make parameters with `blobs.add_blob`."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Called after `setup`, and before every `forward`: shape the tops."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Write the tops' data."""

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        """Write the diffs of the bottoms that `propagate_down` asks for; add to the parameters'."""


LayerClass = TypeVar("LayerClass", bound=type[Layer])


@registry.register
class Python(HostLayer):
    """Runs the class that `python_param` names."""

    bottom_counts = (0, None)
    top_counts = (0, None)
    works_in_place = True
    runs_user_code = has_host_backward = True

    @property
    def public(self) -> object:
        return self.user

    def user_class(self) -> type[Layer]:
        options = self.spec.python_param
        if not (options.module and options.layer) or options.module.startswith("."):
            raise DefinitionError("python_param needs a `module` to import, and a `layer` in it.")
        if switch := user_code.ban():
            raise DefinitionError(
                f"it would import {options.module!r} and run its code, but Python layers are "
                f"forbidden by {switch}."
            )
        try:
            module = importlib.import_module(options.module)
        except ModuleNotFoundError as error:
            if not f"{options.module}.".startswith(f"{error.name}."):
                raise  # The module is there, and this is its own failure.
            raise _MissingModuleError(
                f"cannot find the module {options.module!r}. Add its folder to PYTHONPATH."
            ) from None
        found = getattr(module, options.layer, None)
        if not (isinstance(found, type) and issubclass(found, Layer)):
            raise DefinitionError(
                f"the module {options.module!r} has no subclass of Layer named {options.layer!r}."
            )
        return found

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        spec, user_class = self.spec, self.user_class()
        self.user = user = user_class(spec)  # Caffe passes this argument.
        user.layer_param, user.phase = spec, _Phase(spec.phase)
        user.param_str = spec.python_param.param_str
        user._caffe_spec = spec  # noqa: SLF001 (Any public name could be the user's.)
        vars(user)["param_str_"] = user.param_str  # Its name in py-faster-rcnn's fork.
        self.blobs = user.blobs
        for index, saved in enumerate(spec.blobs):
            with located(f"blob {index}"):
                values = read_data(saved)
            self.blobs.add_blob(*values.shape)
            self.blobs[-1].data[...] = values
        spec.ClearField("blobs")
        user.setup(list(bottoms), list(tops))

    def check_params(self) -> None:
        """No kernel of this layer reads them."""

    def forward_writes(self, param: int) -> bool:
        # Why else would a layer keep a blob from the solver? Averaging a constant does no harm.
        return param < len(self.spec.param) and self.spec.param[param].lr_mult == 0

    def backward_writes(self, param: int) -> bool:
        return self.runs_backward  # The user's code is not told which are frozen.

    @property
    def needs_every_batch(self) -> bool:
        return True  # It may read data of its own, or keep a tally.

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.user.reshape(list(bottoms), list(tops))

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self._require_method("forward", "it is to run")
        self.reshape(bottoms, tops)
        self.user.forward(list(bottoms), list(tops))

    def run_backward_on_host(
        self, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if any(propagate_down) or any(self.needs_param_grad[: len(self.blobs)]):
            remedy = "Define one, or set propagate_down to false and any lr_mult to 0"
            self._require_method("backward", f"a gradient is needed from it. {remedy}")
        self.user.backward(list(tops), list(propagate_down), list(bottoms))

    def _require_method(self, name: str, reason: str) -> None:
        """The base class's own does nothing, so that `super()` can be called."""
        if getattr(getattr(self.user, name), "__func__", None) is getattr(Layer, name):
            kind = type(self.user)
            alike = get_close_matches(name, set(dir(kind)) - set(dir(Layer)), n=1)
            raise DefinitionError(
                f"its class {kind.__name__} has no method {name!r}, but {reason}."
                + "".join(f" Is {other!r} meant to be it?" for other in alike)
            )


class _Registered(Python):
    """A type from `register_layer`."""

    registered: type[Layer]
    plugin: str  # The one that registered it, unless the program itself did.

    def user_class(self) -> type[Layer]:
        if self.plugin and (switch := user_code.ban()):
            raise DefinitionError(
                f"it would run the code of the plug-in {self.plugin}, but Python layers are "
                f"forbidden by {switch}."
            )
        return self.registered


class _MissingModuleError(DefinitionError, ImportError):
    """Scripts written for pycaffe catch an ImportError here."""

    def __str__(self) -> str:
        return str(self.args[0])  # ImportError's own would miss the place that is added later.


def register_layer(type_name: str) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that makes a subclass of `Layer` a type that definitions can name.

    It may replace a fork's type that is built in, but none of BVLC Caffe's.
    """
    if not isinstance(type_name, str) or not type_name:
        raise UsageError('register_layer takes the name of the type: @register_layer("MyType").')
    # Users' own versions of forks' layers must keep working when those come to be built in.
    if type_name in _BVLC_TYPES:
        raise UsageError(f"{type_name!r} is a built-in layer type. Choose another name.")

    def decorate(user_class: LayerClass) -> LayerClass:
        if not (isinstance(user_class, type) and issubclass(user_class, Layer)):
            raise UsageError(f"register_layer takes a subclass of Layer, not {user_class!r}.")
        traits = {"registered": user_class, "plugin": user_code.plugin_being_imported.get()}
        registry.register(type(type_name, (_Registered,), traits))
        user_code.registered_types.add(type_name)
        return user_class

    return decorate
