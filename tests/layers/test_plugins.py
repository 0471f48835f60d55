import copy
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import user_code
from caffe_facade.cli import main
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, layer, lenet_files, make_net, write

PLUGIN = """
import caffe_facade as caffe
open("imported", "w").close()

@caffe.register_layer("Times")
class Times(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.options["times_param"]["factor"]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * self.options["times_param"]["factor"]
"""
NET = inputs(x=(2,)) + layer("Times", options="times_param { factor: 3 }")


@pytest.fixture(autouse=True)
def plugin(clean_slate):
    write(PLUGIN, "my_layers.py")
    yield
    sys.modules.pop("my_layers", None)
    user_code._installed.cache_clear()
    caffe.forbid_python_layers(False)


def register(name):
    return caffe.register_layer(name)(type(name, (caffe.Layer,), {}))


def own_layer(options, name="Own"):
    register(name)
    return make_net(inputs(x=(1,)) + layer(name, "x", "", options)).layers[1]


def test_unknown_blocks_become_plain_values():
    found = own_layer(
        r"""own_param { count: 3 rate: 1e-2 half: .5f less: - 4 mask: 0x10 on: true mode: MAX
              text: "7" joined: "a" 'b\n' empty: "" size: 1 size: 2 one: [5]
              inner { deep < flag: false > } step { at: 1 } step { at: 2 } none {} }
            other_param: { name: "é" }"""
    )
    own = {"count": 3, "rate": 0.01, "half": 0.5, "less": -4, "mask": 16, "on": True}
    own |= {"mode": "MAX", "text": "7", "joined": "ab\n", "empty": "", "size": [1, 2], "one": [5]}
    own |= {"inner": {"deep": {"flag": False}}, "step": [{"at": 1}, {"at": 2}], "none": {}}
    assert repr(found.options) == repr({"own_param": own, "other_param": {"name": "é"}})


def test_a_stock_block_is_among_the_options_only_if_it_has_fields_of_its_own():
    found = own_layer("transform_param { scale: 2 spin: 9 } data_param { batch_size: 4 }")
    assert found.options == {"transform_param": {"scale": 2, "spin": 9}}
    assert found.layer_param.transform_param.scale == 2
    assert found.layer_param.data_param.batch_size == 4


@pytest.mark.parametrize(("field", "parsed"), [("", 2), ("extra: 1", 0)])
def test_it_replaces_a_forks_type_and_still_gets_that_block(field, parsed):
    found = own_layer(f"shuffle_channel_param {{ group: 2 {field} }}", "ShuffleChannel")
    assert found.options["shuffle_channel_param"]["group"] == 2
    assert found.layer_param.HasField("shuffle_channel_param") == bool(parsed)


def test_a_block_that_a_script_set_is_among_the_options():
    register("Own")
    definition = NetParameter()
    definition.layer.add(type="Own", name="own").proposal_param.ratio.extend([0.1, 2])
    options = caffe.Net(definition, caffe.TEST).layers[0].options
    assert options == {"proposal_param": {"ratio": [0.1, 2]}}


def test_net_spec_writes_a_registered_layers_block():
    register("Own")
    block = {"by": np.float32(0.5), "on": True, "name": 'é"\n', "step": [{"at": 1}, {"at": 2}]}
    text = str(caffe.layers.Own(own_param=block).to_proto())
    assert make_net(text).layers[0].options == {"own_param": block}


def test_upgrading_a_file_keeps_the_spellings_that_its_fork_reads():
    register("Own")
    own = "own_param { mode: MAX }", "transform_param { scale: 2 spin: 9 }"
    pooling = layer("Pooling", options="pooling_param { kernel_size: [1, 2, 3] }")
    path = write(layer("Own", "", "x", " ".join(own)) + pooling)
    assert main(["upgrade_net_proto_text", path, "new"]) == 0
    text = Path("new").read_text()
    assert all(block in text for block in own) and text.count("transform_param") == 1
    assert text.count("kernel_size:") == 3 and "own_options" not in text


def test_a_users_own_type_is_no_evidence_of_a_fork():
    register("Flip")
    net = make_net(inputs(x=(1, 2)) + layer("Normalize") + layer("Flip", "x", ""))
    assert list(net.params) == ["normalize"]


def test_a_layers_own_attribute_of_that_name_is_left_alone():
    class Old(caffe.Layer):
        def __init__(self, layer_param):
            self.options = "mine"

    caffe.register_layer("Old")(Old)
    assert make_net(layer("Old", "", "", "old_param { a: 1 }")).layers[0].options == "mine"


@pytest.mark.parametrize(
    "text",
    [
        layer("ReLU", options="own_param { a: 1 }"),
        layer("Own", options="botom: 'x'"),
        layer("Own", options="python_param { parm_str: 'x' }"),
    ],
)
def test_other_unknown_fields_are_still_errors_at_their_lines(text):
    register("Own")
    first = layer("Own", "x", "", "own_param {\n a: 1 }")
    with pytest.raises(DefinitionError, match=r":4:\d+: .*no field named"):
        make_net(inputs(x=(1,)) + first + text)


@pytest.mark.parametrize("name", ["my_layers", "my_layers.py", " my_layers, "])
def test_the_variable_loads_a_plugin_and_copies_keep_the_options(monkeypatch, name):
    monkeypatch.setenv("CAFFE_FACADE_PLUGINS", name)
    path = list(sys.path)
    net = copy.deepcopy(make_net(NET))
    np.testing.assert_array_equal(net.forward(x=[1, 2])["y"], [3, 6])
    assert sys.path == path


def test_a_net_inside_a_solver_has_its_options(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_PLUGINS", "my_layers")
    test = NET.replace("factor: 3", "factor: 4")
    text = f"test_net_param {{ {test} }} train_net_param {{ {NET} }} test_iter: 1 test_interval: 1"
    solver = caffe.get_solver(write(text))
    assert [net.forward(x=[1, 1])["y"][0] for net in (solver.net, *solver.test_nets)] == [3, 4]


def install(module, monkeypatch):
    Path("mine-1.dist-info").mkdir()
    write("Name: mine\nVersion: 1", "mine-1.dist-info/METADATA")
    write(f"[caffe_facade.plugins]\nmine = {module}", "mine-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(Path.cwd())
    user_code._installed.cache_clear()


def test_an_installed_plugin_needs_no_flag(monkeypatch):
    install("my_layers", monkeypatch)
    assert "Times" in caffe.layer_type_list()
    assert make_net(NET).forward(x=[1, 2])["y"][1] == 6


def test_a_broken_installed_plugin_is_only_a_warning(monkeypatch, capfd):
    install("absent", monkeypatch)
    assert make_net(inputs(x=(1,))).inputs == ["x"]
    assert capfd.readouterr().err.count("plug-in absent cannot be loaded") == 1


@pytest.mark.parametrize("command", ["check", "summarize", "time -iterations 1"])
def test_commands_take_the_flag_unless_it_is_forbidden(command, capfd):
    arguments = [*command.split(), "-model", write(NET), "-plugin", "my_layers"]
    assert main([*arguments, "-forbid_python_layers"]) == 1
    assert "-forbid_python_layers forbids them" in capfd.readouterr().err
    assert not Path("imported").exists()
    assert main(arguments) == 0


def test_a_ban_also_covers_a_plugin_that_is_loaded_already(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_PLUGINS", "my_layers")
    make_net(NET)
    caffe.forbid_python_layers()
    with pytest.raises(DefinitionError, match=r"plug-in my_layers.*forbidden"):
        make_net(NET)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "Cannot find"), ("absent.py", "Cannot find"), ("json.py", "another module")],
)
def test_a_plugin_that_cannot_be_found_is_an_error(monkeypatch, name, cause):
    write("", "json.py")
    monkeypatch.setenv("CAFFE_FACADE_PLUGINS", name)
    with pytest.raises(UsageError, match=cause):
        make_net(NET)


def test_every_rank_loads_it(capfd):
    solver = lenet_files("max_iter: 1")
    times = layer("Times", "ip2", "more", "times_param { factor: 3 } loss_weight: 1")
    write(Path("net.prototxt").read_text() + times, "net.prototxt")
    assert main(["train", "-solver", solver, "-workers", "2", "-plugin", "my_layers"]) == 0
    assert Path("small_iter_1.caffemodel").exists()
