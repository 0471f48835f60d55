"""Whatever a layer or a blob is called, its name stays text in all that is written."""

import csv
import io
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

import caffe_facade as caffe
from caffe_facade import draw
from caffe_facade.cli import main
from caffe_facade.proto.caffe_pb2 import NetParameter
from caffe_facade.util import glog
from caffe_facade.util.progress import progress_bar
from tests.support import run_python, write

PLAIN = [
    'say "hi", twice',
    "<b>bold</b>",
    "&lt; &#65; &",
    "\\N\\l ends in \\",
    "a:b {c|d} -> e;",
    "é 层",
    "=1+1",
    "@x = 5",
    "$x^$ \\$",
    "_hidden",
    "[/red] :smile:",
    "../../up",
]
ACTIVE = {"two\nlines": "two\\nlines", "\x1b[2J\r\0": "\\x1b[2J\\r\\x00"}


def net_of(names):
    """A Parameter layer for each name, whose top has that name too."""
    net = NetParameter(name=" ".join(PLAIN))
    for name in names:
        net.layer.add(name=name, type="Parameter", top=[name]).parameter_param.shape.dim.append(1)
    return net


def file_of(names):
    Path("net").write_text(str(net_of(names)), "utf-8")
    return "net"


def numbered(net):
    for number, (blob,) in enumerate(net.params.values(), 1):
        blob.data[...] = number
    return net


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_a_drawing_escapes_what_graphviz_would_obey():
    source = draw.draw_net(net_of(['\\N "&lt;"\x1b']), "LR", "dot").decode()
    assert r'label="\\N \"&amp;lt;\"\\x1b\n(Parameter)"' in source


@pytest.mark.graphviz
def test_graphviz_shows_each_name_as_it_is():
    net = net_of([*PLAIN, *ACTIVE])
    net.layer.add(name="last", type="Split", top=[f"{name}." for name in PLAIN])
    shown = texts(draw.draw_net(net, "LR", "svg"))
    expected = {*PLAIN, *(f"{name}." for name in PLAIN), "two", "lines", "\\x1b[2J\\r\\x00"}
    assert expected <= set(shown)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_survive_from_a_run_through_its_log_to_a_table_and_a_plot(capsys):
    shown = [*PLAIN, *ACTIVE.values()]
    options = f'net: "{file_of([*PLAIN, *ACTIVE])}" display: 1 lr_policy: "fixed"'
    solver = caffe.get_solver(write(options))
    numbered(solver.net)
    solver.step(1)
    log, logs = capsys.readouterr().err, ["_a.log", "=b.log"]
    assert "\x1b" not in log
    for name in logs:
        Path(name).write_text(log, "utf-8")
    with matplotlib.rc_context({"svg.fonttype": "none", "legend.fontsize": 4}):
        assert main(["plot_log", *logs, "-output", "t.csv", "-output", "p.svg"]) == 0
    rows = list(csv.DictReader(io.StringIO(Path("t.csv").read_text("utf-8"))))
    assert [row["run"] for row in rows] == ["_a.log", "./=b.log"]
    assert [float(rows[0][f"train/{name}"]) for name in shown] == list(range(1, len(shown) + 1))
    legends = {f"_a.log, train {name}: {number}" for number, name in enumerate(shown, 1)}
    assert legends <= set(texts(Path("p.svg").read_bytes()))


def test_a_summary_has_one_row_for_each_layer_in_any_encoding():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    job = run_python("-m", "caffe_facade", "summarize", file_of(["é", *ACTIVE]), env=environment)
    names = [line.split()[0] for line in job.stdout.splitlines()[4:7]]
    assert names == ["\\xe9", *ACTIVE.values()], job.stderr


def test_the_log_above_a_progress_bar_is_not_read_as_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Training", 1):
        for name in PLAIN:
            glog.info(name)
    assert "Training" in terminal.getvalue()
    assert all(f"] {name}\n" in terminal.getvalue() for name in PLAIN)


def test_features_go_where_they_are_told_whatever_their_blob_is_called(monkeypatch, tmp_path):
    (inner := tmp_path / "outer" / "inner").mkdir(parents=True)
    monkeypatch.chdir(inner)
    caffe.Net(file_of(["../../up"]), caffe.TEST).save("weights")
    assert main(["extract_features", "weights", "net", "../../up", "db", "1", "lmdb"]) == 0
    assert sorted(os.listdir()) == ["db", "net", "weights"] and os.listdir(tmp_path) == ["outer"]


def test_a_name_that_looks_like_an_element_has_its_own_column():
    outputs = [f"Train net output #{n}: {name} = {n}" for n, name in enumerate(["a", "a", "a[1]"])]
    write("\n".join(["Iteration 0, loss = 9", *outputs]), "log")
    assert main(["plot_log", "log", "-output", "table.csv"]) == 0
    assert Path("table.csv").read_text().splitlines()[1] == "log,0,9.0,0.0,1.0,2.0"
