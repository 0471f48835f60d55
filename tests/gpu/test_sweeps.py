"""Maps and sums over rows and columns, against NumPy, and the code that NVRTC makes of them."""

import re
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda import compiler, cudnn_convolution, program, trials
from caffe_facade.ops.array import Access, ChannelsLast, DType
from caffe_facade.ops.formula import identity
from tests.backends.test_general_ops import tensor
from tests.engine.support import recorded, run_as_it_is
from tests.gpu.nets import INCEPTION, RESIDUAL, classifier, conv, normalized, relu, solver_for
from tests.gpu.support import cost_of, warnings_in
from tests.gpusim.locations import find_toolkit
from tests.support import assert_close, inputs, layer, make_net

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]


def batch_norm_of(x):
    net = make_net(inputs(x=x.shape) + layer("BatchNorm", options="batch_norm_param { eps: 0 }"))
    return net, net.forward(x=x)["y"]


@pytest.mark.parametrize("shape", [(70_000, 1), (22_001, 3), (3_000, 36), (9, 8_200)])
def test_statistics_in_one_pass_lose_nothing_to_a_large_mean_or_a_first_outlier(
    shape, random, capfd
):
    x = (1000 + random.standard_normal(shape)).astype(np.float32)
    x[0] += 200
    exact = x.astype(np.float64)
    net, y = batch_norm_of(x)
    assert_close(y, (exact - exact.mean(0)) / exact.std(0), 1e-4)
    assert_close(net.params["batchnorm"][1].data, exact.var(0, ddof=1), 1e-5)
    assert warnings_in(capfd, "") == []


def test_sums_have_the_same_bits_whichever_block_ends_last(random):
    x = random.standard_normal((20_000, 8))
    net, y = batch_norm_of(x)
    first = y.copy()
    for _ in range(4):
        np.testing.assert_array_equal(net.forward(x=x)["y"], first)


def test_bf16_rounds_to_the_nearest_and_a_tie_to_even():
    given = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, np.inf, np.nan, 2**-130, 0]
    expected = [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.inf, np.nan, 2**-130, 0]
    x, narrow, y = (tensor(np.reshape(given, (2, 4, 1))) for _ in range(3))
    layout = ChannelsLast(2, 4, 1, DType.BFLOAT16)

    def record(ops):
        ops.map(identity, x.read(), out=layout.array(narrow, Access.WRITE))
        ops.map(identity, layout.array(narrow, Access.READ), out=y.overwrite())

    run_as_it_is(recorded(record))
    np.testing.assert_array_equal(y.host().ravel(), expected)


@pytest.mark.simulator
@pytest.mark.cudnn
def test_batch_norm_scale_sum_and_relu_take_two_launches_each_way():
    def launches(blocks):
        names = ["pool", *(f"n{number}" for number in range(blocks))]
        body = "".join(
            normalized(bottom, f"{top}c", 8)
            + layer("Eltwise", f"{bottom} {top}c", top, name=top)
            + relu(top)
            for bottom, top in pairwise(names)
        )
        solver = solver_for(conv("data", "pool", 8) + body + classifier(names[-1])).reuse_memory()
        solver.step(3)
        return cost_of(solver.step, 1).graph_nodes

    caffe.set_precision("tf32")
    assert launches(3) - launches(2) == 3 + 2 + 2  # The convolution has three passes.


def machine_code(source):
    """The instructions of each kernel for an H100."""
    Path("module.cubin").write_bytes(compiler.compile_source(source, 90))
    disassembler = find_toolkit("bin/nvdisasm") / "bin/nvdisasm"
    listing = subprocess.check_output([disassembler, "--print-code", "module.cubin"], text=True)
    return dict(re.findall(r"(?ms)^\.text\.(\w+):$(.*?)(?=^\s*\.section|\Z)", listing))


def loops_of(code):
    """The stretches from a label to a branch back to it."""
    for label in re.finditer(r"(?m)^(\.L_x_\d+):", code):
        if (end := code.rfind(f"`({label[1]})")) > label.end():
            yield code[label.end() : end]


@pytest.mark.simulator  # For the disassembler.
@pytest.mark.cudnn
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_an_h100_moves_activations_128_bits_at_a_time_and_never_divides_an_index(
    precision, monkeypatch
):
    launched = set()
    monkeypatch.setattr(trials, "agree", lambda *arguments: True)
    monkeypatch.setattr(
        program.ProgramBuilder, "launch", lambda _, text, name, *a, **k: launched.add((text, name))
    )
    monkeypatch.setattr(cudnn_convolution, "record", lambda *arguments: None)
    monkeypatch.setattr(cudnn_convolution, "record_with_bias", lambda *arguments: False)
    caffe.set_precision(precision)
    for layers in RESIDUAL, INCEPTION:
        solver_for(layers).reuse_memory().step(1)
    wide = {"sweep", "max_pool", "max_pool_grad", "average_pool", "average_pool_grad"}
    wide |= {"lrn", "lrn_grad"}
    assert wide <= {name for _, name in launched}
    for source, name in launched:
        if name in wide:
            code = machine_code(source)[name]
            assert not re.search(r"\b(STL|LDL)\b", code), f"{name} spills its registers"
            busy = [loop for loop in loops_of(code) if re.search(r"LDG\.E\.128", loop)]
            assert busy, source
            for loop in busy:
                # An integer division starts by converting the divisor with this rounding.
                assert not re.search(r"I2F\S*\.RP", loop), source
                # LRN needs only a part of the packs on either side of its own.
                accesses = re.findall(r"STG\S*" if "lrn" in name else r"(?:LDG|STG)\S*", loop)
                assert all(".128" in access for access in accesses), source
