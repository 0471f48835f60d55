"""Another library's GPU array, written from dlpack.h and DLPack's Python specification."""

import ctypes
from ctypes import (
    POINTER,
    Structure,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

CUDA, FLOAT = 2, 2
READ_ONLY, IS_COPIED = 1, 2
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLDevice(Structure):
    _fields_ = (("device_type", c_int32), ("device_id", c_int32))


class DLDataType(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", DLDevice),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class DLManagedTensor(Structure):
    _fields_ = (("dl_tensor", DLTensor), ("manager_ctx", c_void_p), ("deleter", c_void_p))


class DLManagedTensorVersioned(Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", DLTensor),
    )


def managed_tensor_in(capsule):
    return DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))


class LegacyProducer:
    """From before DLPack 1.0. It owns its structures, so its capsules need no destructor."""

    def __init__(self, address, shape, strides=None, byte_offset=0, bits=32, gpu=0):
        def int64s(values):
            return None if values is None else (c_int64 * len(values))(*values)

        device, dtype = DLDevice(CUDA, gpu), DLDataType(FLOAT, bits, 1)
        layout = int64s(shape), int64s(strides), byte_offset
        self.tensor = DLTensor(address, device, len(shape), dtype, *layout)

    def __dlpack_device__(self):
        return CUDA, self.tensor.device.device_id

    def __dlpack__(self, stream=None):
        return self._capsule(DLManagedTensor(self.tensor), b"dltensor")

    def _capsule(self, managed, name):
        self._managed = managed
        return _new_capsule(ctypes.addressof(managed), name, None)


class Producer(LegacyProducer):
    def __init__(self, *layout, version=(1, 0), flags=0, **options):
        super().__init__(*layout, **options)
        self.version, self.flags = version, flags

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if max_version is None or max_version[0] < 1:
            if self.flags & READ_ONLY:
                raise BufferError("An unversioned capsule cannot say that it is read-only.")
            return super().__dlpack__(stream)
        managed = DLManagedTensorVersioned(self.version, None, None, self.flags, self.tensor)
        return self._capsule(managed, b"dltensor_versioned")
