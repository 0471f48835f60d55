import sys
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import DefinitionError, UsageError
from tests.support import inputs, layer, make_net, run_python, write

VARIABLE = "CAFFE_FACADE_PYTHON_LAYERS"
NET = inputs(x=(1,)) + layer("Python", "x", "", 'python_param { module: "marks" layer: "Idle" }')


@pytest.fixture(autouse=True)
def module_that_leaves_a_mark(clean_slate, monkeypatch):
    write(
        "import caffe_facade\nopen('imported', 'w').close()\nIdle = caffe_facade.Layer", "marks.py"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("marks", None)
    caffe.forbid_python_layers(False)


def test_the_function_forbids_the_import_until_it_is_lifted():
    caffe.forbid_python_layers()
    with pytest.raises(DefinitionError, match=r"layer 'python'.*'marks'.*forbid_python_layers"):
        make_net(NET)
    assert not Path("imported").exists()
    caffe.forbid_python_layers(False)
    make_net(NET)
    assert Path("imported").exists()


@pytest.mark.parametrize(("value", "error"), [("0", DefinitionError), ("no", UsageError)])
def test_a_script_does_not_lift_the_variable(monkeypatch, value, error):
    monkeypatch.setenv(VARIABLE, value)
    caffe.forbid_python_layers(False)
    with pytest.raises(error, match=VARIABLE):
        make_net(NET)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "command", ["check -model net", "summarize net", "time -model net", "train -solver solver"]
)
def test_every_command_takes_the_flag(command, capsys):
    write(NET, "net")
    write('net: "net" lr_policy: "fixed"', "solver")
    assert main([*command.split(), "-forbid_python_layers"]) == 1
    assert "Python layers are forbidden" in "".join(capsys.readouterr())
    assert not Path("imported").exists()


def test_a_type_that_the_program_registered_stays_allowed():
    mine = caffe.register_layer("Mine")(type("Mine", (caffe.Layer,), {}))
    caffe.forbid_python_layers()
    assert isinstance(make_net(NET.replace('"Python"', '"Mine"')).layers[-1], mine)
    assert not Path("imported").exists()


def test_the_flag_reaches_the_processes_that_a_script_starts():
    command = [sys.executable, "-m", "caffe_facade", "summarize", write(NET)]
    script = write(f"import subprocess\nsubprocess.run({command})", "script.py")
    ran = run_python("-m", "caffe_facade", "run", "-forbid_python_layers", script)
    assert "Python layers are forbidden" in ran.stderr
    assert not Path("imported").exists()
