"""Write a net's definition in Python.

    n = NetSpec()
    n.data = layers.Input(shape=dict(dim=[1, 3, 32, 32]))
    n.pool = layers.Pooling(n.data, pool=params.Pooling.MAX, kernel_size=2)
    prototxt = str(n.to_proto())

Blobs and layers take the names that they are assigned to. Others are numbered: `Pooling1`.
"""

import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from caffe_facade import user_code
from caffe_facade.formats import own_options
from caffe_facade.formats.syntax import LISTS_OF_FORKS
from caffe_facade.proto import caffe_pb2
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter


class Top:
    """Output `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> NetParameter:
        """The net of every layer that this blob depends on."""
        return to_proto(self)


class Function:
    """A layer, with its input blobs and its options."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for position, top in enumerate(inputs):
            if not isinstance(top, Top):
                raise TypeError(f"Input {position} of {type_name} must be a Top, not {top!r}.")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop: int = _whole(self.params.pop("ntop", 1), "ntop")
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class _UnknownNameError(KeyError, AttributeError):
    """pycaffe raises KeyError, while `hasattr` and `copy` need AttributeError."""


class NetSpec:
    """Names blobs, by attribute or by key. `tops` holds them in order."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise _UnknownNameError(name)
        return self.tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        if self.tops.pop(name, None) is None:
            raise _UnknownNameError(name)

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    __getattr__, __setattr__, __delattr__ = __getitem__, __setitem__, __delitem__

    def keys(self) -> list[str]:
        """The names, in the order in which they were first assigned."""
        return list(self.tops)

    def vals(self) -> list[Any]:
        """The blobs, in the order of `keys`."""
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Add to, or replace, the options of the layer that makes a blob."""
        _maker(self[name]).params.update(params)

    def to_proto(self) -> NetParameter:
        """The net of every layer that the named blobs depend on."""
        makers = [_maker(top) for top in self.tops.values()]
        return _Writer({top: name for name, top in self.tops.items()}).write(makers)


def to_proto(*tops: Top | Function) -> NetParameter:
    """The net of every layer that the blobs depend on, with automatic names."""
    return _Writer({}).write(map(_maker, tops))


def _maker(top: object) -> Function:
    if isinstance(top, Top):
        return top.fn
    if isinstance(top, Function):
        return top
    raise AttributeError(f"A net is made of what `layers` returns, one top a name, not {top!r}.")


class _Writer:
    def __init__(self, names: dict[Top | Function, str]) -> None:
        self._names = names
        self._numbered: Counter[str] = Counter()
        self._written: dict[Function, LayerParameter] = {}

    def write(self, wanted: Iterable[Function]) -> NetParameter:
        # Depth first, on a stack of our own: Python's is too shallow for a thousand layers.
        stack = list(wanted)[::-1]
        while stack:
            function = stack.pop()
            if missing := [top.fn for top in function.inputs if top.fn not in self._written]:
                stack += [function, *reversed(missing)]
            elif function not in self._written:
                self._written[function] = self._layer(function)
        return NetParameter(layer=self._written.values())

    def _layer(self, function: Function) -> LayerParameter:
        bottoms = [self._written[top.fn].top[top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [self._name(top) for top in function.tops]
        name = self._name(function.tops[0] if function.tops else function)
        layer = LayerParameter(name=name, type=function.type_name, bottom=bottoms, top=tops)
        own = _param_names.get(function.type_name)
        own = own or _SHARED_BLOCKS.get(function.type_name)
        options = getattr(layer, f"{own}_param") if own else layer
        for key, value in function.params.items():
            target = options if key in options.DESCRIPTOR.fields_by_name else layer
            try:
                if _is_own_block(layer, key, value):
                    own_options.add_block(layer, key, value)
                else:
                    assign_proto(target, key, value)
            except (AttributeError, TypeError, ValueError) as error:
                error.add_note(f"In option {key!r} of layer {name!r} ({function.type_name}).")
                raise
        return layer

    def _name(self, thing: Top | Function) -> str:
        if thing not in self._names:
            kind = _maker(thing).type_name
            self._numbered[kind] += 1
            self._names[thing] = f"{kind}{self._numbered[kind]}"
        return self._names[thing]


def _is_own_block(layer: LayerParameter, name: str, value: Any) -> bool:
    """Whether it is for a registered layer's `options`."""
    if name in layer.DESCRIPTOR.fields_by_name or not name.endswith("_param"):
        return False
    user_code.load_plugins()
    return layer.type in user_code.registered_types and isinstance(value, Mapping)


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a message's field. A dict fills a message, and a repeated field takes one value too."""
    if isinstance(val, list | tuple) and len(val) > 1:
        name = LISTS_OF_FORKS.get((proto.DESCRIPTOR.name, name), name)
    field: Any = proto.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        raise AttributeError(f"{proto.DESCRIPTOR.name} has no field {name!r}.")
    slot = getattr(proto, name)
    if hasattr(slot, "extend"):
        for item in _items(val):
            if field.message_type:
                _fill(slot.add(), item)
            else:
                slot.append(_scalar(field, item))
    elif field.message_type:
        _fill(slot, val)
    else:
        setattr(proto, name, _scalar(field, val))


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return value.flat
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return value if is_many else [value]


def _fill(message: Message, value: Any) -> None:
    if isinstance(value, Message):
        message.MergeFrom(value)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            assign_proto(message, name, item)
    else:
        raise TypeError(f"A {message.DESCRIPTOR.name} is given as a dict, not as {value!r}.")


def _scalar(field: FieldDescriptor, value: Any) -> Any:
    """Today's protobuf refuses much that scripts pass, such as NumPy's numbers and `n / 2`."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if field.cpp_type == field.CPPTYPE_STRING:
        if not isinstance(value, os.PathLike):
            return value
        # A root is put before names as it is, and a Path has no final slash.
        return os.path.join(value, "") if field.name == "root_folder" else os.fspath(value)
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return float(value) if isinstance(value, Real) else value
    if field.enum_type and isinstance(value, str):
        if value not in field.enum_type.values_by_name:
            choices = ", ".join(field.enum_type.values_by_name)
            raise ValueError(f"{field.name} is one of {choices}, not {value!r}.")
        return field.enum_type.values_by_name[value].number
    number = _whole(value, field.name)
    return bool(number) if field.cpp_type == field.CPPTYPE_BOOL else number


def _whole(value: Any, name: str) -> int:
    if not isinstance(value, Real) or not float(value).is_integer():
        raise TypeError(f"{name} takes a whole number, not {value!r}.")
    return int(value)  # type: ignore[call-overload,no-any-return]


class Layers:
    """`layers.Type(*bottoms, ntop=1, in_place=False, **options)` specifies a layer of any type.

    It returns the layer's top, a tuple if it has several, or the layer itself if it has none.
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def specify(*bottoms: Top, **options: Any) -> Any:
            function = Function(name, bottoms, options)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return specify


class Parameters:
    """The constants of layers' options, such as `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter")


def param_name_dict() -> dict[str, str]:
    """The stem of each layer type's options field: {"InnerProduct": "inner_product", ...}."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }


# Types whose options are in a message that is named after another.
_SHARED_BLOCKS = {
    "CTCGreedyDecoder": "ctc_decoder",
    "LargeMarginInnerProduct": "largemargin_inner_product",
    "NdConvolution": "convolution",
    "NdPooling": "pooling",
    "WarpCTCLoss": "ctc_loss",
}
_param_names = param_name_dict()  # Scripts add to it, under this name of pycaffe's.
layers = Layers()
params = Parameters()
