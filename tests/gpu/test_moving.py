import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DeviceError, UsageError
from tests import gpusim
from tests.support import assert_all_close, inputs, layer, lenet_solver, make_net, weights_of

pytestmark = pytest.mark.gpu
TESTED = "test_iter: 2 test_interval: 2"
two_gpus = pytest.mark.simulator


@pytest.mark.parametrize(
    "route",
    [["cuda", "cpu", 0], pytest.param(["cuda:1", "cuda:0", "cpu"], marks=two_gpus)],
    ids=str,
)
def test_a_solver_that_moves_trains_as_one_that_stays(route):
    stays, moves = lenet_solver(TESTED), lenet_solver(TESTED)
    for place in route:
        assert moves.to(place) is moves
        assert moves.device == moves.net.device == moves.test_nets[0].device
        moves.step(3)
        stays.step(3)
    assert_all_close(moves.net.params_data, stays.net.params_data)
    assert moves.val_loss == pytest.approx(stays.val_loss, rel=1e-4)
    assert caffe.current_device() == stays.device == "cpu"


def test_shared_parameters_stay_shared():
    dense = "inner_product_param { num_output: 1 bias_term: false } param { name: 'w' }"
    layers = layer("InnerProduct", "x", "a", dense, "a") + layer(
        "InnerProduct", "a", "b", dense, "b"
    )
    net = make_net(inputs(x=(1, 1)) + layers).cuda()
    net.params["a"][0].data[...] = 3
    assert net.forward(x=[[1]])["b"] == 9
    net.cpu().params["b"][0].data[...] += 1
    assert net.forward()["b"] == 16


@two_gpus
def test_leaving_a_gpu_frees_it_and_staying_costs_nothing():
    gc.collect()
    empty, solver = gpusim.counters(), lenet_solver(TESTED).cuda(1)
    solver.step(2)
    before = gpusim.counters()
    solver.to("cuda:1")
    assert gpusim.counters() == before
    solver.cpu()
    assert gpusim.counters().live_bytes == empty.live_bytes


@two_gpus
def test_two_nets_train_on_two_gpus_in_two_threads():
    def train(solver):
        solver.step(10)
        return weights_of(solver.net)

    solvers = [lenet_solver().cuda(index) for index in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, solvers)
    np.testing.assert_equal(first, second)
    assert_all_close(first, train(lenet_solver()))
    weights = solvers[1].net.params["ip1"][0]
    assert weights.data_view.device == "cuda:1"
    caffe.set_mode_gpu()
    with pytest.raises(UsageError, match="GPU 0, but a blob is on cuda:1"):
        caffe.pycuda_util.scal(2, weights)


def test_the_mode_holds_in_other_threads_but_a_block_does_not():
    assert caffe.gpu_available() and caffe.device_count() >= 1
    caffe.set_mode_gpu()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(caffe.current_device).result() == "cuda:0"
        with pytest.raises(KeyError), caffe.using_device("cpu"):
            assert make_net(inputs(x=(1,))).device == "cpu"
            assert pool.submit(caffe.current_device).result() == "cuda:0"
            raise KeyError
    assert caffe.current_device() == "cuda:0"


def test_a_failed_move_leaves_the_net_where_it_was():
    net = make_net(inputs(x=(1,))).cuda()
    with pytest.raises(DeviceError, match="no GPU 99"):
        net.to("cuda:99")
    with pytest.raises(UsageError, match="'tpu'"):
        net.to("tpu")
    assert net.device == "cuda:0"
