"""GPU arrays that arrive through DLPack, from producers of every age."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.backends.cuda.device import open_device
from caffe_facade.errors import UsageError
from tests.gpu.producer import CUDA, READ_ONLY, LegacyProducer, Producer
from tests.gpu.ranks import holding

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]
VALUES = np.arange(-10, 14, dtype=np.float32).reshape(2, 3, 4)
PRODUCERS = {
    "legacy": LegacyProducer,
    "versioned": Producer,
    "newer-minor": partial(Producer, version=(1, 3)),
    "read-only": partial(Producer, flags=READ_ONLY),
}
KEYS = [np.s_[...], np.s_[::-1], np.s_[:, ::-2, ::-1], np.s_[1, 2, 3, ...], np.s_[:, 2:2]]


@pytest.fixture
def address(gpu_mode):
    """Of VALUES on the GPU."""
    memory = holding(runtime.chosen_gpu().context, VALUES)
    yield memory.address


def offset_of(part):
    return part.ctypes.data - VALUES.ctypes.data


def copied(source, shape):
    blob = caffe.Blob(shape)
    blob.copy_from(source)
    return blob.data


@pytest.mark.parametrize("key", KEYS, ids=str)
@pytest.mark.parametrize("producer", PRODUCERS.values(), ids=PRODUCERS)
def test_a_blob_takes_any_view_from_any_producer(address, producer, key):
    part = VALUES[key]
    source = producer(address, part.shape, [s // 4 for s in part.strides], offset_of(part))
    assert_array_equal(copied(source, part.shape), part, strict=True)


def test_no_strides_mean_c_order(address):
    assert_array_equal(copied(LegacyProducer(address, VALUES.shape), VALUES.shape), VALUES)


@pytest.mark.parametrize("mode", [caffe.set_mode_gpu, caffe.set_mode_cpu])
def test_a_negative_stride_that_was_divided_as_unsigned_is_understood(address, mode):
    part = VALUES[::-1, :, ::-1]
    strides = [stride % 2**64 // 4 for stride in part.strides]  # As CuPy 14.2.0 computes them.
    assert strides[2] == 4611686018427387903  # The value in CuPy's own report of the bug.
    mode()
    source = Producer(address + offset_of(part), part.shape, strides)
    assert_array_equal(copied(source, part.shape), part)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"version": (2, 0)}, "DLPack 2"), ({"bits": 64}, "float32"), ({"byte_offset": 2}, "aligned")],
)
def test_an_array_that_cannot_be_read_is_refused(address, options, message):
    with pytest.raises(UsageError, match=message):
        copied(Producer(address, [4], **options), [4])


@pytest.mark.parametrize("gpu", [0, pytest.param(1, marks=pytest.mark.simulator)])
def test_the_producer_is_given_our_stream_with_its_own_gpu_current(gpu):
    context, seen = open_device(gpu).context, []
    memory = holding(context, VALUES)

    class Watchful(Producer):
        def __dlpack__(self, **options):
            seen.append((options["stream"], context.is_current()))
            return super().__dlpack__(**options)

    assert_array_equal(copied(Watchful(memory.address, [24], gpu=gpu), [24]), VALUES.ravel())
    assert seen == [(int(context.stream), True)]


def posing_as(array, export):
    """NumPy and PyTorch never read what they export, so a host array can stand for a GPU's."""

    def dlpack(stream, **options):
        return export(array).__dlpack__(**options)

    return SimpleNamespace(__dlpack_device__=lambda: (CUDA, 0), __dlpack__=dlpack)


def numpy_array_at(address, read_only):
    interface = VALUES.__array_interface__ | {"data": (address, read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def test_numpys_capsule_of_a_read_only_array_is_read_and_then_released(address):
    array = numpy_array_at(address, read_only=np.lib.NumpyVersion(np.__version__) >= "2.1.0")
    alive = weakref.ref(array)
    assert_array_equal(copied(posing_as(array, np.flip), VALUES.shape), np.flip(VALUES))
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.torch
def test_pytorchs_capsule_is_read(address):
    import torch

    source = posing_as(numpy_array_at(address, False), lambda x: torch.from_numpy(x)[1, :, 1:].T)
    assert_array_equal(copied(source, (3, 3)), VALUES[1, :, 1:].T)
