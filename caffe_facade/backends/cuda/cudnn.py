"""cuDNN's graph API, by ctypes: its descriptors, its handle and its errors.

The API has one kind of object, a descriptor, which is given attributes and then finalized.
Names here are those of cudnn_graph.h, and a test compiles these tables against that header.
"""

import ctypes
import enum
import functools
import weakref
from ctypes import byref, c_bool, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.errors import DeviceError

INSTALL_HINT = "Install the package with its [cudnn] extra, or [cudnn12] beside [cuda12]."
OLDEST_VERSION = 9, 8  # The first that can describe a card.
_P, _I = c_void_p, c_int
# The result, and then the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cudnnGetVersion": (c_size_t,),
    "cudnnGetErrorString": (c_char_p, _I),
    "cudnnGetLastErrorString": (None, _P, c_size_t),
    "cudnnCreate": (_I, _P),
    "cudnnDestroy": (_I, _P),
    "cudnnSetStream": (_I, _P, _P),
    "cudnnBackendCreateDescriptor": (_I, _I, _P),
    "cudnnBackendDestroyDescriptor": (_I, _P),
    "cudnnBackendSetAttribute": (_I, _P, _I, _I, c_int64, _P),
    "cudnnBackendGetAttribute": (_I, _P, _I, _I, c_int64, _P, _P),
    "cudnnBackendFinalize": (_I, _P),
    "cudnnBackendExecute": (_I, _P, _P, _P),
}
DATA_FLOAT, DATA_BFLOAT16, CROSS_CORRELATION = 0, 9, 1
POINTWISE_ADD, POINTWISE_RELU_FWD, PROPAGATE_NAN = 0, 100, 1
BEHAVIOR_NOTE_RUNTIME_COMPILATION = 0
STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004


class Type(enum.IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    VOID_PTR = 6
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    NAN_PROPOGATION = 10  # So spelled in the header.
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    BACKEND_DESCRIPTOR = 15
    BEHAVIOR_NOTE = 19
    INT32 = 23
    CHAR = 24


class Kind(enum.IntEnum):
    """Of a descriptor."""

    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATION_POINTWISE = 13
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17
    DEVICEPROP = 38


class HeurMode(enum.IntEnum):
    """In the order that they are asked: cuDNN's quick ranking, its slower one, its last resorts."""

    A = 3
    B = 1
    FALLBACK = 2


class NumericalNote(enum.IntEnum):
    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    NONDETERMINISTIC = 4


_INT, _FLOAT, _DESCRIPTOR = Type.INT64, Type.FLOAT, Type.BACKEND_DESCRIPTOR
# For each kind of descriptor, the number and the type of the attributes that we use.
ATTRIBUTES: dict[Kind, dict[str, tuple[int, Type]]] = {
    Kind.POINTWISE: {
        "mode": (0, Type.POINTWISE_MODE),
        "math_prec": (1, Type.DATA_TYPE),
        "nan_propagation": (2, Type.NAN_PROPOGATION),
    },
    Kind.CONVOLUTION: {
        "comp_type": (100, Type.DATA_TYPE),
        "conv_mode": (101, Type.CONVOLUTION_MODE),
        "dilations": (102, _INT),
        "filter_strides": (103, _INT),
        "post_paddings": (104, _INT),
        "pre_paddings": (105, _INT),
        "spatial_dims": (106, _INT),
    },
    Kind.ENGINEHEUR: {
        "mode": (200, Type.HEUR_MODE),
        "operation_graph": (201, _DESCRIPTOR),
        "results": (202, _DESCRIPTOR),
        "deviceprop": (204, _DESCRIPTOR),
    },
    Kind.ENGINECFG: {"engine": (300, _DESCRIPTOR)},
    Kind.EXECUTION_PLAN: {"engine_config": (401, _DESCRIPTOR), "workspace_size": (402, _INT)},
    Kind.OPERATION_CONVOLUTION_FORWARD: {
        "alpha": (700, _FLOAT),
        "beta": (701, _FLOAT),
        "conv_desc": (702, _DESCRIPTOR),
        "w": (703, _DESCRIPTOR),
        "x": (704, _DESCRIPTOR),
        "y": (705, _DESCRIPTOR),
    },
    Kind.OPERATION_CONVOLUTION_BACKWARD_DATA: {
        "alpha": (706, _FLOAT),
        "beta": (707, _FLOAT),
        "conv_desc": (708, _DESCRIPTOR),
        "w": (709, _DESCRIPTOR),
        "dx": (710, _DESCRIPTOR),
        "dy": (711, _DESCRIPTOR),
    },
    Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER: {
        "alpha": (712, _FLOAT),
        "beta": (713, _FLOAT),
        "conv_desc": (714, _DESCRIPTOR),
        "dw": (715, _DESCRIPTOR),
        "x": (716, _DESCRIPTOR),
        "dy": (717, _DESCRIPTOR),
    },
    Kind.OPERATION_POINTWISE: {
        "pw_descriptor": (750, _DESCRIPTOR),
        "xdesc": (751, _DESCRIPTOR),
        "bdesc": (752, _DESCRIPTOR),
        "ydesc": (753, _DESCRIPTOR),
    },
    Kind.OPERATIONGRAPH: {"handle": (800, Type.HANDLE), "ops": (801, _DESCRIPTOR)},
    Kind.TENSOR: {
        "byte_alignment": (900, _INT),
        "data_type": (901, Type.DATA_TYPE),
        "dimensions": (902, _INT),
        "strides": (903, _INT),
        "unique_id": (906, _INT),
        "is_virtual": (907, Type.BOOLEAN),
    },
    Kind.VARIANT_PACK: {
        "unique_ids": (1000, _INT),
        "data_pointers": (1001, Type.VOID_PTR),
        "workspace": (1003, Type.VOID_PTR),
    },
    Kind.ENGINE: {
        "global_index": (1301, _INT),
        "numerical_note": (1303, Type.NUMERICAL_NOTE),
        "behavior_note": (1305, Type.BEHAVIOR_NOTE),
    },
    Kind.DEVICEPROP: {"device_id": (2700, Type.INT32), "json_representation": (2702, Type.CHAR)},
}
_POINTERS = Type.HANDLE, Type.VOID_PTR, Type.BACKEND_DESCRIPTOR
# Every other type is an enum, and so an int.
_C_TYPES: dict[Type, Any] = {
    _INT: c_int64,
    _FLOAT: c_float,
    Type.CHAR: c_char,
    Type.BOOLEAN: c_bool,
}
_C_TYPES |= dict.fromkeys(_POINTERS, c_void_p)


@functools.cache
def _library() -> ctypes.CDLL:
    library = driver.load_library("cudnn", INSTALL_HINT)
    library.cudnnGetVersion.restype = c_size_t
    if _split_version(library.cudnnGetVersion()) < OLDEST_VERSION:
        raise DeviceError(
            "The installed cuDNN is older than {}.{}. {}".format(*OLDEST_VERSION, INSTALL_HINT)
        )
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        detail = ctypes.create_string_buffer(500)
        _library().cudnnGetLastErrorString(detail, len(detail))
        reason = " ".join(detail.value.decode(errors="replace").split())
        no_memory = status == STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
        raise (driver.OutOfMemory if no_memory else DeviceError)(
            f"{name} failed with {_library().cudnnGetErrorString(status).decode()}"
            + (f" ({reason})." if reason else ".")
        )


def available() -> bool:
    try:
        _library()
    except DeviceError:
        return False
    return True


def version() -> tuple[int, int]:
    return _split_version(_library().cudnnGetVersion())


def _split_version(number: int) -> tuple[int, int]:
    return number // 10000, number % 10000 // 100


class Descriptor:
    """One that is given no attributes is left blank, for cuDNN to fill in."""

    def __init__(self, kind: Kind, **attributes: Any) -> None:
        self._attributes, self.pointer = ATTRIBUTES[kind], c_void_p()
        _call("cudnnBackendCreateDescriptor", kind, byref(self.pointer))
        # cuDNN may go on referring to what a descriptor was made from, so that is destroyed later.
        self.sources: list[object] = list(attributes.values())
        weakref.finalize(self, _destroy, self.pointer, self.sources).atexit = False
        for name, value in attributes.items():
            number, type_ = self._attributes[name]
            values = value if isinstance(value, tuple | list | bytes) else [value]
            array = _array(type_, len(values))(*(getattr(v, "pointer", v) for v in values))
            self.sources.append(array)
            _call("cudnnBackendSetAttribute", self.pointer, number, type_, len(array), array)
        if attributes:
            _call("cudnnBackendFinalize", self.pointer)

    def values(self, name: str, most: int = 1) -> Any:
        """An attribute's numbers as a list, or its characters as bytes."""
        array = _array(self._attributes[name][1], most)()
        return array[: self._get(name, most, array)]

    def descriptors(self, name: str, kind: Kind, most: int = 1) -> list["Descriptor"]:
        blanks = [Descriptor(kind) for _ in range(most)]
        for blank in blanks:
            blank.sources.append(self)
        return blanks[: self._get(name, most, (c_void_p * most)(*(b.pointer for b in blanks)))]

    def count(self, name: str) -> int:
        """How many elements an attribute of varying length has."""
        return self._get(name, 0, None)

    def _get(self, name: str, most: int, array: Any) -> int:
        (number, type_), count = self._attributes[name], c_int64()
        _call("cudnnBackendGetAttribute", self.pointer, number, type_, most, byref(count), array)
        return count.value


def _array(type_: Type, length: int) -> Any:
    return _C_TYPES.get(type_, c_int) * length


def _destroy(pointer: c_void_p, sources: list[object]) -> None:
    if not driver.inherited_by_fork():
        _library().cudnnBackendDestroyDescriptor(pointer)


class Handle:
    """cuDNN on one GPU, for one thread at a time. It is used with the context current."""

    def __init__(self, context: Context) -> None:
        self.context, self.pointer = context, c_void_p()
        _call("cudnnCreate", byref(self.pointer))
        context.release_with(self, functools.partial(_call, "cudnnDestroy", self.pointer))

    def execute(self, plan: Descriptor, variant_pack: Descriptor, stream: Any) -> None:
        _call("cudnnSetStream", self.pointer, int(stream))
        _call("cudnnBackendExecute", self.pointer, plan.pointer, variant_pack.pointer)


def describe_device(context: Context) -> str:
    """What cuDNN knows of a card, as JSON."""
    with context.entered():
        card = Descriptor(Kind.DEVICEPROP, device_id=context.index)
        text = card.values("json_representation", card.count("json_representation"))
    return str(text.rstrip(b"\0").decode())


def described_device(description: str) -> Descriptor:
    """A card that need not be present. cuDNN can rank and plan for it, but run nothing."""
    return Descriptor(Kind.DEVICEPROP, json_representation=description.encode() + b"\0")
