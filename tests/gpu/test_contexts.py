"""Sharing the context with PyCUDA, from any thread, and leaving cleanly."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade.pycuda_util import CaffeCudaContext, caffe_cuda_context
from tests.gpu.support import blob_of, output_of, scale

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]


def pycuda_has_context():
    from pycuda.driver import Context

    return Context.get_current() is not None


def test_the_context_manager_nests_and_survives_exceptions():
    array = blob_of([1, 2]).data_as_pycuda_gpuarray()
    with caffe_cuda_context():
        with pytest.raises(KeyError), caffe_cuda_context():
            raise KeyError
        assert_array_equal(array.copy().get(), [1, 2])
    assert not pycuda_has_context()


def test_both_kinds_of_context_raise_value_error_in_cpu_mode():
    caffe.set_mode_cpu()
    with pytest.raises(ValueError, match="set_mode_gpu"), caffe_cuda_context():
        pass
    with pytest.raises(ValueError, match="set_mode_gpu"):
        CaffeCudaContext()


def test_a_held_context_lasts_until_it_is_closed_or_dropped():
    first, second = CaffeCudaContext(), CaffeCudaContext()
    first.close()
    first.close()
    assert pycuda_has_context()
    del second
    assert not pycuda_has_context()


def test_synchronize_publishes_writes_through_kept_views():
    blob = blob_of([1, 2])
    with CaffeCudaContext() as context:
        array, kept = blob.data_as_pycuda_gpuarray(), blob.data
        kept[0] = 5
        context.synchronize()
        assert_array_equal(array.get(), [5, 2])


def test_new_threads_use_the_handle_with_no_context_of_their_own(blas):
    def doubled(value):
        blob = blob_of([value])
        array = blob.data_as_pycuda_gpuarray()
        for _ in range(20):
            scale(2, array)
            blob.data[0] /= 2
        scale(2, array)
        return blob.data.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(doubled, range(8))) == list(range(0, 16, 2))


@pytest.mark.parametrize(
    "ending",
    [
        "work()",
        "work(); kept.append(kept); raise SystemExit",
        "work(); in_thread(kept.clear)",
        "in_thread(work); in_thread(work); kept.clear()",
        "threading.Thread(target=work).start()",
        "in_thread(lambda: (work(), kept.clear()), daemon=True)",
    ],
    ids=["held", "in-a-cycle", "dropped-elsewhere", "ended-threads", "unjoined", "daemon"],
)
def test_the_process_exits_cleanly_with_contexts_loans_and_views_left_open(ending):
    script = f"""
        import threading
        caffe.set_mode_gpu()
        kept = []
        def work():
            context, blob = caffe.pycuda_util.CaffeCudaContext(), caffe.Blob([2])
            blob.data[...] = 3
            kept.extend([context, blob.data, array := blob.data_as_pycuda_gpuarray()])
            print(array.get().sum())
        def in_thread(target, **options):
            thread = threading.Thread(target=target, **options)
            thread.start()
            thread.join()
        {ending}
    """
    assert set(output_of(script).split()) == {"6.0"}
