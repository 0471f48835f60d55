"""A GPU that is missing, full or inherited gives an exception that names the way out."""

import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade import runtime
from caffe_facade.errors import DeviceError
from tests.gpu.support import blob_of, output_of

pytestmark = pytest.mark.gpu

ATTEMPT = """
        def attempt(*calls):
            for call in calls:
                try:
                    call()
                except caffe.errors.DeviceError as error:
                    print(error, flush=True)
"""


def test_with_no_gpu_every_door_says_so_and_the_mode_stays_cpu():
    script = f"""{ATTEMPT}
        attempt(caffe.set_mode_gpu, lambda: caffe.set_device(0), caffe.cublas_handle)
        attempt(caffe.Blob([1]).data_as_pycuda_gpuarray)
        assert caffe.check_mode_cpu()
    """
    errors = output_of(script, GPUSIM_DEVICES="0", CUDA_VISIBLE_DEVICES="").splitlines()
    assert ["NO_DEVICE" in error and "-gpu none" in error for error in errors] == [True] * 4


def test_running_out_of_memory_gives_the_sizes_and_leaves_the_gpu_usable(gpu_mode):
    with pytest.raises(DeviceError, match=r"GPU 0 is out of memory: 1048576\.0 MiB more"):
        runtime.chosen_gpu().allocate(2**38)
    blob = blob_of([1, 2])
    caffe.pycuda_util.scal(2, blob)
    assert_array_equal(blob.data, [2, 4])


@pytest.mark.simulator
def test_a_net_that_does_not_fit_names_its_layer_and_runs_once_it_is_smaller():
    script = f"""{ATTEMPT}
        from tests.support import inputs, layer, make_net
        caffe.set_mode_gpu()
        net = make_net(inputs(x=[2**24]) + layer("ReLU"))
        attempt(net.forward)
        net = make_net(inputs(x=[2]) + layer("ReLU"))
        print(net.forward(x=[-1, 3])["y"].tolist())
    """
    error, result = output_of(script, GPUSIM_MEMORY_MB="100").splitlines()
    assert "'relu'" in error
    assert "out of memory" in error
    assert result == "[0.0, 3.0]"


@pytest.mark.simulator
def test_garbage_is_collected_before_memory_is_said_to_be_out():
    script = """
        import gc
        gc.disable()
        for _ in range(3):
            blob = caffe.Blob([2**24])
            blob.cycle = blob
            print(blob.gpu_data_ptr > 0)
    """
    assert output_of(script, GPUSIM_MEMORY_MB="100").split() == ["True"] * 3


def test_a_forked_child_is_told_to_spawn_and_does_not_harm_its_parent():
    script = f"""{ATTEMPT}
        import multiprocessing
        caffe.set_mode_gpu()
        caffe.cublas_handle()
        blob = caffe.Blob([1])
        blob.data[...] = 2
        caffe.pycuda_util.scal(2, blob)
        def child():
            caffe.set_precision("float32")
            attempt(caffe.set_mode_gpu, caffe.cublas_handle, lambda: blob.data)
            attempt(caffe.pycuda_util.CaffeCudaContext, lambda: blob.gpu_diff_ptr)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        print(process.exitcode, blob.data.item())
    """
    *errors, parent = output_of(script).splitlines()
    assert ['get_context("spawn")' in error for error in errors] == [True] * 5
    assert parent == "0 4.0"


@pytest.mark.simulator
def test_a_child_forked_after_scikit_cuda_started_cuda_is_told_to_spawn():
    script = f"""{ATTEMPT}
        import multiprocessing, skcuda.cublas
        fork = multiprocessing.get_context("fork")
        fork.Process(target=attempt, args=[caffe.set_mode_gpu]).start()
    """
    assert 'get_context("spawn")' in output_of(script)
