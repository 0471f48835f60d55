import textwrap

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cpu import ops
from tests.backends.bf16 import bf16_products
from tests.engine.support import peak_bytes
from tests.support import inputs, layer, make_net, run_python


def copying_net(values):
    """A convolution that multiplies each value by 1."""
    options = "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }"
    x = np.stack([values, np.zeros_like(values)]).reshape(1, 2, 1, -1)
    net = make_net(inputs(x=x.shape) + layer("Convolution", options=options), caffe.TEST)
    net.params["convolution"][0].data[:, :, 0, 0] = np.eye(2)
    net.blobs["x"].data[...] = x
    return lambda: net.forward()["y"][0, 0, 0].tolist()


def test_rounding_goes_to_even_and_keeps_what_is_not_finite():
    nan_in_the_lower_half = np.uint32(0x7F800001).view(np.float32)
    values = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -np.inf, 3.4e38, nan_in_the_lower_half]
    with bf16_products():
        results = copying_net(np.float32(values))()
    np.testing.assert_equal(results, [1, 1 + 2**-6, 1 + 2**-7, -np.inf, np.inf, np.nan])


def test_a_net_follows_the_precision_from_pass_to_pass():
    run = copying_net([1 + 2**-10])
    assert run() == [1 + 2**-10]
    with bf16_products():
        assert run() == [1]
    assert run() == [1 + 2**-10]


@pytest.mark.parametrize(("depth", "outputs"), [(60_000, 1), (200_000, 16)])
def test_a_narrow_or_very_deep_inner_product_takes_no_room_for_packing(depth, outputs):
    options = f"inner_product_param {{ num_output: {outputs} }}"
    text = inputs(x=(1, depth)) + layer("InnerProduct", options=options)
    first, second = (make_net(text, caffe.TEST) for _ in range(2))
    for net in first, second:
        net.blobs["x"].data[...] = net.params["innerproduct"][0].data[...] = 1
    with bf16_products():
        assert first.forward()["y"].tolist() == [[depth] * outputs]  # This compiles the kernels.
        assert peak_bytes(second.forward) < 2**19


def test_a_cpu_without_the_instruction_computes_in_float32_and_says_so_once(monkeypatch, capfd):
    monkeypatch.setattr(ops, "HAS_BF16_DOT", False)
    caffe.set_precision("bf16")
    assert [copying_net([1 + 2**-10])() for _ in range(2)] == [[1 + 2**-10]] * 2
    assert capfd.readouterr().err.count("computes in float32") == 1


@pytest.mark.parametrize(("is_bf16", "instruction"), [(True, "vdpbf16ps"), (False, "vfmadd")])
def test_a_tile_compiles_to_whole_registers_of_a_cpu_that_has_it(monkeypatch, is_bf16, instruction):
    monkeypatch.setenv("CAFFE_FACADE_CACHE_CPU", "cache")
    script = f"""
        from caffe_facade.backends.cpu.kernels import translation
        features = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16,+evex512"
        cpu = translation.target_cpu()._replace(name="sapphirerapids", features=features)
        translation.target_cpu = lambda: cpu
        def show(module, **options):
            compile(module, **options)
            print(translation.new_machine().emit_assembly(module))
            raise SystemExit
        compile, translation.machine_code = translation.machine_code, show
        from caffe_facade.backends.cpu.kernels import epilogue, tiles
        assert tiles.PANEL == 64
        tiles.multiply.address(tile=tiles.Tile(tiles.PANEL, epilogue.STORE, {is_bf16}))
    """
    result = run_python("-c", textwrap.dedent(script))
    lines = [line for line in result.stdout.splitlines() if instruction in line]
    assert len(lines) >= 24, result.stderr
    assert all("%zmm" in line and "%rsp" not in line for line in lines)
