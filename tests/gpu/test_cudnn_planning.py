"""NVIDIA's real header and library, which ranks and plans for an H100 that is only described."""

import itertools
import sys

import pytest
from google.protobuf import text_format

import caffe_facade as caffe
from caffe_facade.backends.cuda import cudnn
from caffe_facade.backends.cuda.cudnn import NumericalNote
from caffe_facade.backends.cuda.cudnn_choice import Chooser
from caffe_facade.backends.cuda.cudnn_engines import ranking_lookup
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.passes import Pass, Task
from caffe_facade.errors import DeviceError
from caffe_facade.ops.geometry import Convolution
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.gpu.headers import check_against
from tests.gpusim.locations import find_cudnn
from tests.support import ROOT, write

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]
MIB = 2**20
MODELS = sorted(
    path.parent.name
    for path in ROOT.glob("models/*/deploy.prototxt")
    if '"Convolution"' in path.read_text()
)
# VGG-16's second layer. Its input and its output take 784 MiB each.
LARGE = Convolution(64, 64, 64, 1, (224, 224), (3, 3), (1, 1), (1, 1), (1, 1))


@pytest.fixture(scope="module")
def rankings():
    description = (ROOT / "tests/gpusim/cudnn/h100.json").read_text()
    return ranking_lookup(cudnn.described_device(description))


def choose(rankings, task, tf32=True, limit=sys.maxsize, check=lambda engine: None):
    return Chooser(rankings, tf32, limit, check).choose(task)


def convolutions_of(model):
    """At a batch of 1, and at that of its training net."""
    deploy, training = (
        text_format.Parse((ROOT / "models" / model / name).read_text(), NetParameter())
        for name in ("deploy.prototxt", "train_val.prototxt")
    )
    for layer in deploy.layer:
        layer.inner_product_param.ClearField("weight_filler")  # These would take seconds.
    blobs = caffe.Net(write(str(deploy)), caffe.TEST).blobs
    source = training.layer[0]
    batches = {1, source.data_param.batch_size or source.dense_image_data_param.batch_size}
    for layer, images in itertools.product(deploy.layer, batches):
        if layer.type == "Convolution":
            _, channels, *size = blobs[layer.bottom[0]].shape
            given = layer.convolution_param
            counts = images, channels, given.num_output, given.group
            window = given.kernel_size, given.stride or [1], given.pad or [0], given.dilation or [1]
            yield Convolution(*counts, tuple(size), *(2 * tuple(values) for values in window))


@pytest.mark.simulator  # For the g++ that comes with it.
def test_the_signatures_and_constants_are_those_of_nvidias_header():
    names = "DATA_FLOAT", "CROSS_CORRELATION", "STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    names += "DATA_BFLOAT16", "POINTWISE_ADD", "POINTWISE_RELU_FWD", "PROPAGATE_NAN"
    names += ("BEHAVIOR_NOTE_RUNTIME_COMPILATION",)
    constants = {f"CUDNN_{name}": getattr(cudnn, name) for name in names}
    for members, spelling in [
        (cudnn.Type, "CUDNN_TYPE_{}"),
        (cudnn.Kind, "CUDNN_BACKEND_{}_DESCRIPTOR"),
        (cudnn.HeurMode, "CUDNN_HEUR_MODE_{}"),
        (NumericalNote, "CUDNN_NUMERICAL_NOTE_{}"),
    ]:
        constants |= {spelling.format(member.name): member.value for member in members}
    for kind, attributes in cudnn.ATTRIBUTES.items():
        prefix = f"CUDNN_ATTR_{kind.name.replace('BACKWARD', 'BWD')}_"
        constants |= {prefix + name.upper(): number for name, (number, _) in attributes.items()}
    check_against(find_cudnn() / "include/cudnn.h", cudnn.SIGNATURES, constants)


def test_a_refusal_comes_with_cudnns_own_explanation(rankings):
    shape = Convolution(2, 4, 6, 2, (9,), (3,), (1,), (-1,), (1,))
    with pytest.raises(DeviceError, match=r"CUDNN_STATUS_BAD_PARAM\w* \(.+\)"):
        rankings(Task(shape, Pass.FORWARD))


@pytest.mark.parametrize("model", MODELS)
def test_every_convolution_of_the_models_gets_a_repeatable_plan(rankings, model):
    shapes = set(convolutions_of(model))
    assert shapes
    passes = [(kind, False) for kind in Pass] + [(Pass.WEIGHT_GRAD, True)]
    for shape, (kind, accumulate) in itertools.product(shapes, passes):
        task = Task(shape, kind, accumulate)
        ((plain, _),) = choose(rankings, task, tf32=False).calls
        ((fast, _),) = (choice := choose(rankings, task)).calls
        assert not plain.uses_tensor_cores, task
        assert NumericalNote.NONDETERMINISTIC not in plain.notes | fast.notes, task
        if not (fast.uses_tensor_cores or task.is_depthwise):
            # cuDNN 9.10 has none for the input gradient of one image in groups.
            assert shape.images == 1, f"{task}: {choice}"
            assert choice.why_off_tensor_cores == "cuDNN offers no such engine."


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize("limit", [512 * MIB, 32 * MIB])
def test_a_small_workspace_splits_the_batch_and_keeps_the_tensor_cores(rankings, kind, limit):
    calls = choose(rankings, Task(LARGE, kind), limit=limit).calls
    assert len(calls) > 1
    first = 0
    for engine, offsets in calls:
        assert engine.uses_tensor_cores
        assert engine.workspace_bytes <= limit
        assert offsets == (first * 64 * 224 * 224 * 4, 0, first * 64 * 224 * 224 * 4)
        assert engine.task.accumulate == (kind is Pass.WEIGHT_GRAD and first > 0)
        first += engine.task.shape.images
    assert first == 64


def test_with_no_room_for_one_image_the_whole_batch_leaves_the_tensor_cores(rankings):
    choice = choose(rankings, Task(LARGE, Pass.FORWARD), limit=MIB)
    ((engine, _),) = choice.calls
    assert not engine.uses_tensor_cores
    assert "For a batch of 1, an engine needs" in choice.why_off_tensor_cores


def test_a_trial_with_no_room_splits_the_batch_so_that_each_part_is_aligned(rankings):
    def check(engine):
        if engine.task.shape.images > 5:
            raise OutOfMemory("planted")

    odd = Convolution(10, 3, 8, 1, (9, 9), (3, 3), (1, 1), (0, 0), (1, 1))
    calls = choose(rankings, Task(odd, Pass.FORWARD), tf32=False, check=check).calls
    assert [engine.task.shape.images for engine, _ in calls] == [4, 4, 2]
    assert [offsets.x for _, offsets in calls] == [0, 4 * 972, 8 * 972]
