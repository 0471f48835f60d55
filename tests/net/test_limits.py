"""Sizes past the limits are refused at once, and a lack of memory says how much was needed."""

import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cpu import memory
from caffe_facade.data.prefetch import Prefetcher
from caffe_facade.errors import DataError, HostMemoryError, ShapeError, WeightsError
from caffe_facade.proto.caffe_pb2 import BlobProto, NetParameter
from tests.gpu.support import output_of
from tests.support import data_layer, inputs, layer, make_net, write, write_lmdb

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
HUGE = 2**31 - 1
IMPOSSIBLE_SHAPES = [
    ((2**31,), "too large"),
    ((2**16, 2**16), "too large"),
    ((0, 2**62, 2**62), "too large"),
    ((1,) * 33, "33 axes"),
    ((2**62,) * 100_000, "100000 axes"),
    ((-1, -1), "negative size"),
]
each_impossible_shape = pytest.mark.parametrize(
    ("shape", "cause"), IMPOSSIBLE_SHAPES, ids=[cause for _, cause in IMPOSSIBLE_SHAPES]
)


def under_a_cap(script, spare_mib):
    """What a script prints. After its call to `cap()` it has little more memory, and a minute."""
    start = f"""
        import resource
        from tests.support import inputs, layer, make_net

        def cap():
            pages = int(open("/proc/self/statm").read().split()[0])
            size = pages * resource.getpagesize() + {spare_mib} * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
            seconds = 60 + int(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

        def attempt(call):
            try:
                call()
            except caffe.CaffeError as error:
                print(type(error).__name__, error)
            else:
                print("accepted")
    """
    return output_of(start + script, CAFFE_FACADE_THREADS="1").splitlines()


@each_impossible_shape
def test_a_blob_refuses_an_impossible_shape_and_keeps_its_own(shape, cause):
    blob = caffe.Blob([2])
    blob.data[...] = 1, 2
    with pytest.raises(ShapeError, match=cause):
        blob.reshape(*shape)
    assert blob.data.tolist() == [1, 2]


def test_the_largest_shapes_are_accepted():
    assert caffe.Blob([HUGE]).count == HUGE
    assert caffe.Blob([1] * 32).data.ndim == 32


@each_impossible_shape
def test_weights_and_means_that_declare_an_impossible_shape_are_refused(shape, cause):
    saved = BlobProto(shape={"dim": shape}, data=[] if 0 in shape else [1])
    Path("mean").write_bytes(saved.SerializeToString())
    write_lmdb("db", np.zeros((1, 1, 2, 2), np.uint8), [0])
    with pytest.raises((DataError, WeightsError), match=f"mean file mean: .*{cause}"):
        make_net(data_layer(options='transform_param { mean_file: "mean" }'))
    weights = NetParameter(layer=[{"name": "prelu", "type": "PReLU", "blobs": [saved]}])
    Path("weights").write_bytes(weights.SerializeToString())
    with pytest.raises(WeightsError, match=f"'prelu'.*{cause}"):
        make_net(inputs(x=[1, 2]) + layer("PReLU")).copy_from("weights")


def convolution(kind, options):
    return kind, f"convolution_param {{ num_output: 4 {options} }}"


ABSURD = [
    ("InnerProduct", f"inner_product_param {{ num_output: {HUGE} }}"),
    ("Embed", f"embed_param {{ num_output: {HUGE} input_dim: {HUGE} }}"),
    ("Tile", f"tile_param {{ tiles: {HUGE} }}"),
    ("Reshape", f"reshape_param {{ shape {{ dim: [{2**62}, {2**62}] }} }}"),
    ("Upsample", f"upsample_param {{ scale: {HUGE} }}"),
    ("Interp", f"interp_param {{ height: {HUGE} width: {HUGE} }}"),
    ("SPP", "spp_param { pyramid_height: 16 }"),
    ("LRN", f"lrn_param {{ local_size: {HUGE} norm_region: WITHIN_CHANNEL }}"),
    ("Pooling", f"pooling_param {{ kernel_size: {HUGE} pad: {HUGE - 1} stride: {HUGE} }}"),
    ("Pooling", f"pooling_param {{ kernel_size: 1 stride: {HUGE} }}"),
    convolution("Convolution", "kernel_size: 50000"),
    convolution("Convolution", f"kernel_size: 1 group: {HUGE}"),
    convolution("Convolution", f"kernel_size: 1 pad: {HUGE}"),
    # The tops of these are small.
    convolution("Convolution", f"kernel_size: 1 pad: {HUGE} stride: {HUGE}"),
    convolution("Convolution", "kernel_size: 3 pad: 1000000000 dilation: 1000000000"),
    convolution("Convolution", f"kernel_size: 3 group: 4 stride: {HUGE}"),
    convolution("Deconvolution", "kernel_size: 3 pad: 1000000000 dilation: 1000000000"),
    convolution("Deconvolution", f"kernel_size: 3 stride: {HUGE}"),
    convolution("Im2col", f"kernel_size: 1 pad: {HUGE} stride: {HUGE}"),
]


@on_linux
def test_absurd_options_are_refused_as_the_net_is_built_in_little_memory():
    write_lmdb("db", np.zeros((1, 1, 2, 2), np.uint8), [0])
    texts = [inputs(x=[2, 4, 6, 6]) + layer(kind, options=options) for kind, options in ABSURD]
    texts += [
        data_layer(batch=HUGE),
        inputs(x=[10**8, 1, 1], cont=[10**8, 1])
        + layer("LSTM", "x cont", options="recurrent_param { num_output: 1 }"),
        layer("DummyData", "", "y", f"dummy_data_param {{ shape {{ dim: [{HUGE}, 2] }} }}"),
    ]
    script = f"""
        cap()
        for text in {texts!r}:
            attempt(lambda: make_net(text))
    """
    for text, outcome in zip(texts, under_a_cap(script, 200), strict=True):
        assert outcome.startswith("ShapeError"), text
        assert ": layer '" in outcome


@on_linux
def test_an_absurd_prefetch_depth_is_not_obeyed():
    write_lmdb("db", np.zeros((1, 1, 2, 2), np.uint8), [7])
    text = data_layer(batch=1).replace("batch_size", f"prefetch: {HUGE} batch_size")
    script = f"""
        make_net(inputs(x=[1]) + layer("ReLU")).forward()
        cap()
        print(make_net({text!r}).forward()["label"].item())
    """
    assert under_a_cap(script, 400) == ["7.0"]


@on_linux
def test_running_out_of_host_memory_gives_the_size_and_leaves_the_net_usable():
    script = """
        kinds = "ReLU", "AbsVal", "TanH"
        net = make_net(inputs(x=[2]) + "".join(map(layer, kinds, "xab", "aby")))
        net.forward()
        cap()
        net.blobs["x"].reshape(2**26)
        attempt(net.forward)
        net.blobs["x"].reshape(2**25 + 1)  # Which fits only if the failed pass kept nothing.
        print(net.forward()["y"].size)
        net.blobs["x"].reshape(2**28)
        attempt(lambda: net.blobs["x"].diff)
        net.blobs["x"].reshape(2)
        print(net.forward(x=[-1, 100])["y"].tolist())
        options = "inner_product_param { num_output: 262144 }"
        attempt(lambda: make_net(inputs(x=[1, 1024]) + layer("InnerProduct", options=options)))
    """
    in_pass, size, in_blob, result, in_setup = under_a_cap(script, 640)
    assert in_pass.startswith("HostMemoryError")
    assert "layer 'absval' (AbsVal)" in in_pass
    assert "blob 'b': the host is out of memory: 256.0 MiB more" in in_pass
    assert "the diff of blob 'x': the host is out of memory: 1024.0 MiB more" in in_blob
    assert (size, result) == (str(2**25 + 1), "[0.0, 1.0]")
    assert in_setup.startswith("HostMemoryError")
    assert "layer 'innerproduct'" in in_setup
    assert "1.00 GiB" in in_setup


@pytest.fixture(params=["machine", "cgroup v1", "cgroup v2"])
def host_with_200_mib(request, monkeypatch, tmp_path):
    """Linux's files for a process that holds 50 of 200 MiB, with 50 MiB of swap."""
    total = 200 * 1024 if request.param == "machine" else 2**30
    files = {
        "proc/meminfo": f"MemTotal: {total} kB\nSwapTotal: 51200 kB\nHugePages_Total: 0\n",
        "proc/self/status": "Name:\tpython\nRssAnon:\t 51200 kB\nVmSwap:\t 0 kB\n",
    }
    if request.param == "cgroup v1":
        files["proc/self/cgroup"] = "5:cpu,cpuacct:/\n4:memory:/docker/a\n0::/\n"
        files["sys/fs/cgroup/memory/memory.limit_in_bytes"] = f"{200 * 2**20}\n"
    elif request.param == "cgroup v2":
        files["proc/self/cgroup"] = "0::/job/step\n"
        files["sys/fs/cgroup/job/memory.max"] = f"{200 * 2**20}\n"
        files["sys/fs/cgroup/job/step/memory.max"] = "max\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)


def test_what_linux_would_grant_and_then_kill_for_is_refused(host_with_200_mib):
    net = make_net(inputs(x=[2**25]) + layer("ReLU"))  # Each blob would fit alone.
    with pytest.raises(MemoryError, match=r"256\.0 MiB more are needed, and at most 200\.0 MiB"):
        net.forward()
    net.blobs["x"].reshape(2)
    assert net.forward(x=[-1, 3])["y"].tolist() == [0, 3]
    options = "inner_product_param { num_output: 32768 }"
    with pytest.raises(HostMemoryError, match=r"layer 'innerproduct'.* 256\.0 MiB more"):
        make_net(inputs(x=[1, 1024]) + layer("InnerProduct", options=options))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("batch", "outputs", "gib", "size"),
    [(2**20, 1, 0.5, r"a batch of 1048576: .* 1080\.0 MiB"), (2**20, 2000, 4, r" \d{4,5}\.\d MiB")],
    ids=["the batch", "the layers"],
)
def test_a_batch_that_cannot_fit_is_refused_before_it_is_read(
    monkeypatch, trains, batch, outputs, gib, size
):
    write_lmdb("db", np.zeros((2, 1, 8, 8), np.uint8), [0, 0])
    options = f"inner_product_param {{ num_output: {outputs} }}"
    text = data_layer(batch=batch) + layer("InnerProduct", "data", "a", options)
    text += layer("SoftmaxWithLoss", "a label")
    solver = caffe.get_solver(write(f'net_param {{ {text} }} lr_policy: "fixed"')).reuse_memory()
    monkeypatch.setattr(memory, "_room", lambda: int(gib * 2**30))
    monkeypatch.setattr(Prefetcher, "take", lambda _: pytest.fail("It has begun to read."))
    with pytest.raises(HostMemoryError, match=f"{size} more are needed"):
        solver.step(1) if trains else solver.net.forward()


@pytest.mark.parametrize("reuses", [False, True])
def test_blobs_that_share_memory_take_back_a_shape_that_did_not_fit(host_with_200_mib, reuses):
    text = inputs(x=[1, 2]) + layer("Flatten", "x", "a") + layer("ReLU", "a", "b")
    net = make_net(text + layer("AbsVal", "b", "c") + layer("Eltwise", "c x"), caffe.TEST)
    if reuses:
        net.reuse_memory()
    net.blobs["x"].reshape(2**26, 2)
    with pytest.raises(HostMemoryError):
        net.forward()
    net.blobs["x"].reshape(1, 2)
    assert net.forward(x=[[-1, 3]])["y"].tolist() == [[-1, 6]]


@pytest.mark.gpu
@pytest.mark.simulator
def test_running_out_of_device_memory_gives_the_size_and_leaves_the_net_usable():
    script = """
        from tests.support import inputs, layer, make_net
        caffe.set_mode_gpu()
        kinds = "ReLU", "AbsVal", "ReLU6"
        net = make_net(inputs(x=[2**20]) + "".join(map(layer, kinds, "xab", "aby")))
        try:
            net.forward()
        except caffe.errors.DeviceError as error:
            print(error)
        net.blobs["x"].reshape(2**19)  # Which fits only if the failed pass kept nothing.
        net.blobs["x"].data[:2] = -1, 100
        print(net.forward()["y"][:2].tolist())
    """
    error, result = output_of(script, GPUSIM_MEMORY_MB="10").splitlines()
    assert "layer 'absval' (AbsVal)" in error
    assert "blob 'b': GPU 0 is out of memory: 4.0 MiB more" in error
    assert result == "[0.0, 6.0]"
