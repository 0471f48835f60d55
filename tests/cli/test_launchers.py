import subprocess
from pathlib import Path

import pytest

from caffe_facade.cli import main
from tests.support import lenet_files, run_python, write


@pytest.mark.parametrize("folder", [".", "build", "build/tools"])
def test_an_old_shell_script_finds_its_tools(folder):
    lenet_files("max_iter: 1")
    assert main(["link", folder]) == main(["link", folder]) == 0
    script = "./build/tools/caffe --minloglevel 2 -solver solver.prototxt train --logtostderr"
    result = subprocess.run(script, shell=True, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert Path("small_iter_1.caffemodel").exists()
    assert "convert_imageset" in Path("build/tools/convert_imageset.bin").read_text()


def test_link_never_replaces_a_real_tool(capfd):
    Path("tools").mkdir()
    write("ELF", "tools/extract_features.bin")
    assert main(["link", "tools"]) == 1
    assert "extract_features.bin exists" in capfd.readouterr().err
    assert [path.read_text() for path in Path("tools").iterdir()] == ["ELF"]


@pytest.fixture
def old_checkout():
    Path("old/caffe").mkdir(parents=True)
    write("raise ImportError('no _caffe.so')", "old/caffe/__init__.py")


def test_run_binds_caffe_before_an_old_checkout_can(old_checkout):
    script = "import sys; sys.path.insert(0, 'old'); import caffe.proto.caffe_pb2\n"
    write(script + "print(__name__, caffe.__name__, sys.argv); sys.exit(3)", "script.py")
    result = run_python("-m", "caffe_facade", "run", "script.py", "-v", "--gpu", "0")
    assert result.stdout == "__main__ caffe_facade ['script.py', '-v', '--gpu', '0']\n"
    assert result.returncode == 3


def test_run_takes_from_the_checkout_only_the_modules_that_we_lack(old_checkout):
    write("from caffe import layers\nfrom .proto import caffe_pb2\nwho = 1", "old/caffe/libs.py")
    write("raise ImportError('not this one')", "old/caffe/io.py")
    Path("python/caffe").mkdir(parents=True)
    write("who = 2", "python/caffe/beside.py")
    script = """
import sys; sys.path.insert(0, 'old')
from caffe import beside, libs
import caffe.io, caffe.libs
from caffe.libs import *
print(who, beside.who, caffe.libs is libs is sys.modules['caffe.libs'], caffe.io.__name__)
import caffe.absent
"""
    result = run_python("-m", "caffe_facade", "run", write(script, "script.py"))
    assert result.stdout == "1 2 True caffe_facade.io\n"
    assert "No module named 'caffe.absent'" in result.stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_run_binds_caffe_in_children_and_in_theirs(old_checkout, method):
    script = f"""
import multiprocessing, sys
sys.path.insert(0, "old")
import caffe

def descend(depth):
    print(depth, caffe.__name__, flush=True)
    if depth < 2:
        multiprocessing.get_context({method!r}).Process(target=descend, args=[depth + 1]).start()

if __name__ == "__main__":
    descend(0)
    multiprocessing.active_children()[0].join()
"""
    result = run_python("-m", "caffe_facade", "run", write(script, "script.py"))
    assert result.stdout.splitlines() == [f"{n} caffe_facade" for n in range(3)], result.stderr


def test_run_shows_where_the_script_met_one_of_our_errors():
    write("import caffe\ncaffe.Net('absent', caffe.TEST)", "script.py")
    result = run_python("-m", "caffe_facade", "run", "script.py")
    assert 'File "script.py", line 2' in result.stderr and "FileError" in result.stderr
    assert result.returncode == 1
