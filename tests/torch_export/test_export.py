import importlib.util
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_encoding
from safetensors.numpy import load_file, save_file

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import ExportError, FileError, UsageError
from caffe_facade.torch_export import folder, registry
from caffe_facade.torch_export.names import MODULE_ATTRIBUTES
from tests.onnx_export.cases import block
from tests.support import ROOT, inputs, layer, run_python, with_weights, write
from tests.torch_export.support import (
    assert_same_results,
    exported,
    load,
    source,
    tensors,
)

SMALL = (
    'name: "Small" '
    + inputs(data=(1, 3, 9, 7))
    + layer("Convolution", "data", "conv", block("convolution", num_output=4, kernel_size=3), "c/1")
    + layer("BatchNorm", "conv", "conv", name="bn")
    + layer("Scale", "conv", "conv", block("scale", bias_term=True))
    + layer("ReLU", "conv", "conv")
    + layer("Pooling", "conv", "pool", block("pooling", kernel_size=3, stride=2))
    + layer("Softmax", "pool", "prob")
)
TINY = inputs(x=(1, 2)) + layer("PReLU")


def export(text=TINY, output="out", **options):
    return caffe.export_torch(write(text), None, output, **{"check": False} | options)


def all_files():
    files = (path for path in Path().rglob("*") if path.suffix != ".prototxt")
    return {str(path): path.is_file() and path.read_bytes() for path in files}


def test_the_source_is_as_a_person_would_write_it_and_needs_no_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    export(SMALL)
    assert source().split("\n\n\n")[1] == (
        """class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.c_1 = nn.Conv2d(3, 4, kernel_size=3)
        self.bn = nn.BatchNorm2d(4)
        self.relu = nn.ReLU()
        self.pooling = nn.MaxPool2d(kernel_size=3, stride=2, ceil_mode=True)
        self.softmax = nn.Softmax(dim=1)

    def forward(self, data: Tensor) -> dict[str, Tensor]:
        # In Caffe, data was 1 x 3 x 9 x 7.
        conv = self.c_1(data)
        conv = self.bn(conv)
        conv = self.relu(conv)
        pool = self.pooling(conv)
        prob = self.softmax(pool)
        return {"prob": prob}"""
    )
    assert "caffe_facade" not in source()
    assert load_file("out/model.safetensors")["c_1.weight"].shape == (4, 3, 3, 3)
    with pytest.raises(UsageError, match=r"needs torch.*\[torch\].*-nocheck"):
        export(check=True)


def test_a_detectors_source_has_only_its_helpers_and_satisfies_a_formatter_and_a_linter():
    caffe.export_torch(ROOT / "models/small_ssd/deploy.prototxt", None, "out", check=False)
    names = set(re.findall(r"^(?:class|def) (\w+)", source(), re.MULTILINE))
    assert names - {"FrozenBatchNorm", "L2Norm"} == {"PriorBox", "DetectionOutput", "Net", "load"}
    for command in ["format", "--diff"], ["check", "--select=E,F,I"]:
        done = run_python("-m", "ruff", *command, "--isolated", "--line-length=100", "out")
        assert done.returncode == 0, done.stdout


@pytest.mark.torch
def test_the_command_compares_at_another_batch_and_another_size(random, capsys):
    import torch

    model, weights = with_weights(SMALL, random)
    state = torch.get_rng_state()
    assert main(["export_torch", "-model", model, "-weights", weights, "-output", "out"]) == 0
    shapes = re.findall(r"prob from (.*): \d", capsys.readouterr().out)
    assert shapes == ["1 x 3 x 9 x 7", "2 x 3 x 9 x 7", "1 x 3 x 12 x 12"]
    assert sorted(os.listdir("out")) == ["model.py", "model.safetensors"]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.torch
def test_a_size_at_which_the_net_itself_fails_is_not_compared():
    text = inputs(x=(1, 1, 4, 4))
    text += layer("Pooling", "x", "p mask", block("pooling", kernel_size=2, stride=2))
    text += layer("Upsample", "p mask", "y", block("upsample", upsample_h=4, upsample_w=4))
    shapes = {d.input_shapes[0] for d in export(text, check=True).differences}
    assert shapes == {(1, 1, 4, 4), (2, 1, 4, 4)}


@pytest.mark.torch
def test_it_loads_in_eval_mode_from_any_working_folder(random, monkeypatch):
    exported(SMALL, random)
    spec = importlib.util.spec_from_file_location("model", "out/model.py")
    spec.loader.exec_module(model := importlib.util.module_from_spec(spec))
    monkeypatch.chdir(ROOT)
    assert not any(module.training for module in model.load().modules())


@pytest.mark.torch
def test_chosen_outputs_end_the_net_and_keep_their_own_values(random):
    text = inputs(x=(2, 3), label=(2,)) + layer("BatchNorm", "x", "normal")
    text += layer("Scale", "normal", "y", block("scale", bias_term=True))
    files = with_weights(text + layer("SoftmaxWithLoss", "y label", "loss"), random)
    report = caffe.export_torch(*files, "out", (5, 3), outputs=["y", "normal"])
    assert (report.inputs, report.outputs) == ({"x": (5, 3)}, ["y", "normal"])
    assert {d.blob for d in report.differences} == {"y", "normal"} and report.difference < 1e-5


AWKWARD = [
    *b"a/b a_b a-b 1 class None self torch F nn Tensor crop_like train eval type forward".split(),
    *b"training _modules __x __debug__ _ layer blob load Net train_ a_b_2 fi".split(),
    *(name.encode() for name in ["ﬁ", "卷积", "a\u2028b\u202e", "x²"]),
    b'"""\nraise SystemExit #',
    b"back\\",
    b"{x}', (\r\x00",
    b"caf\xe9",
    b"long, (name) = " * 12,
]


@pytest.mark.torch
def test_any_name_stays_text(random):
    quoted = [f'"{text_encoding.CEscape(name, False)}"' for name in AWKWARD]
    text = f"name: {' '.join(quoted)}\n"
    for name in quoted:
        text += f'layer {{ type: "Input" top: {name} input_param {{ shape {{ dim: [1, 2] }} }} }}'
        text += f'layer {{ name: {name} type: "PReLU" bottom: {name} top: {name} }}\n'
    model, weights = with_weights(text, random)
    files = [Path(model).rename('a"""\\N\n.prototxt'), Path(weights).rename(os.fsdecode(b"\xff"))]
    caffe.export_torch(*files, "out", check=False)
    net, module = caffe.Net(*files, caffe.TEST), load()
    assert_same_results(module, net, {name: -random.random((1, 2)) for name in net.inputs})
    for attribute, name in ("a_b", "a_b"), ("train_", "train_"), ("卷积", "卷积"), ("layer_1", "1"):
        assert getattr(module, attribute).weight.tolist() == net.params[name][0].data.tolist()


@pytest.mark.torch
def test_the_names_that_a_module_has_are_all_known():
    import torch

    assert {name for name in dir(torch.nn.Module()) if name[0] != "_"} <= MODULE_ATTRIBUTES


def test_one_error_names_all_that_cannot_be_exported():
    text = inputs(x=(1, 2)) + layer("Python", "x", "a") + layer("Novel", "a", "b")
    text += layer("Dropout", "b", "b", "phase: TRAIN") + layer("EuclideanLoss", "b x", "loss")
    with pytest.raises(ExportError, match=r"(?s)-outputs.*Python.*Novel.*Dropout.*EuclideanLoss"):
        export(text)
    assert not all_files()


def test_a_convolution_over_four_axes_is_refused_by_name():
    options = block("convolution", num_output=1, kernel_size=1)
    with pytest.raises(ExportError, match=r"'convolution'.*4 spatial axes"):
        export(inputs(x=[1] * 6) + layer("Convolution", options=options))


def test_a_net_with_no_output_is_refused():
    with pytest.raises(ExportError, match=r"no output.*-outputs"):
        export(TINY + layer("Silence", "y", ""))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("wrong", "message"),
    [("x.abs() * 1.01", "differ"), ("x.abs()[:1]", "differ"), ("x @ x", "cannot run")],
)
def test_a_wrong_model_is_not_written(wrong, message, monkeypatch):
    export()
    before = all_files()
    monkeypatch.setitem(registry.CONVERTERS, "AbsVal", lambda site, x: wrong)
    for output in "out", "new":
        with pytest.raises(ExportError, match=message):
            export(inputs(x=(1, 2)) + layer("AbsVal"), output, check=True)
    assert all_files() == before


@pytest.mark.torch
def test_a_rounding_error_that_tips_a_choice_is_no_failure(monkeypatch):
    text = inputs(x=(1, 2)) + layer("Power", "x", "p", block("power", scale=0, shift=1))
    text += layer("Threshold", "p", "y", block("threshold", threshold=1))
    monkeypatch.setitem(registry.CONVERTERS, "Power", lambda site, x: "0 * x + 1.000001")
    assert 0 < export(text, check=True).difference < 1e-5
    assert load()(*tensors([[0, 0]]))["y"].tolist() == [[1, 1]]
    monkeypatch.setitem(registry.CONVERTERS, "Power", lambda site, x: "0 * x + 2")
    with pytest.raises(ExportError, match="p from 1 x 2"):
        export(text, check=True)


def test_a_second_export_replaces_only_its_own_files():
    export()
    write("mine", "out/notes.txt")
    Path("out/model.py").write_bytes(source().replace("\n", "\r\n").encode())  # As Git may.
    export(SMALL)
    assert sorted(os.listdir("out")) == ["model.py", "model.safetensors", "notes.txt"]
    assert "Conv2d" in source() and "bn.bias" in load_file("out/model.safetensors")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.py", lambda path: write(source() + "# My note.\n", path)),
        ("model.py", lambda path: write("import torch\n", path)),
        ("model.safetensors", lambda path: save_file({"tuned": np.ones(2)}, path)),
        ("model.safetensors", lambda path: write("", path)),
    ],
)
def test_a_users_own_file_is_not_replaced(name, change):
    export()
    change(f"out/{name}")
    before = all_files()
    with pytest.raises(FileError, match=f"{name} was not written by export_torch, or has been"):
        export(SMALL)
    assert all_files() == before


@pytest.mark.parametrize("has_files", [False, True])
def test_if_the_weights_cannot_be_replaced_neither_is_the_source(has_files, monkeypatch):
    def publish(partial, target):
        if target.name == "model.safetensors":
            raise PermissionError(13, "Permission denied")
        partial.replace(target)

    export() if has_files else os.mkdir("out")
    before = all_files()
    monkeypatch.setattr(folder, "publish", publish)
    with pytest.raises(FileError, match="Permission denied"):
        export(SMALL)
    assert all_files() == before


@pytest.mark.parametrize("output", ["a.prototxt", "missing/out"])
def test_the_output_must_be_a_folder_or_a_new_name_in_one(output):
    write("", "a.prototxt")
    with pytest.raises(FileError, match="must be a folder"):
        export(output=output)


@pytest.mark.torch
def test_no_gradient_passes_where_propagate_down_is_false(random):
    text = inputs(x=(2, 3)) + layer("Bias", "x", "a", name="first")
    _, module = exported(text + layer("Bias", "a", "b", "propagate_down: false", "second"), random)
    module(*tensors(np.ones((2, 3))))["b"].sum().backward()
    assert [weights.grad is None for weights in module.parameters()] == [True, False]


@pytest.mark.torch
def test_a_batch_norm_with_no_statistics_learns_them_soon(random):
    caffe.export_torch(write(inputs(x=(64, 1)) + layer("BatchNorm")), None, "out", check=False)
    module = load().train()
    for batch in tensors(*random.normal(5, 1, (100, 64, 1))):
        module(batch)
    assert abs(module.eval()(*tensors([[5]]))["y"].item()) < 0.2


def test_a_trained_batch_norm_keeps_its_pace_of_forgetting(random):
    files = with_weights(inputs(x=(2, 3)) + layer("BatchNorm"), random)
    caffe.export_torch(*files, "out", check=False)
    assert "nn.BatchNorm1d(3, momentum=0.001, affine=False)" in source()
