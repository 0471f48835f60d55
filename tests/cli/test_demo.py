import os
import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from caffe_facade.cli import main
from tests.support import ROOT, run_python


def test_the_demo_learns_from_a_wheel_and_its_suggestions_run(monkeypatch):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "caffe-demo*", "wheelhouse")
    shutil.copytree(ROOT, "source", ignore=ignored)
    built = run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    assert built.returncode == 0, built.stderr
    (wheel,) = Path("dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    sources = [p for p in Path("source/caffe_facade").rglob("*") if "__pycache__" not in p.parts]
    assert [p for p in sources if not Path("site", *p.parts[1:]).exists()] == []

    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    result = run_python("-m", "caffe_facade", "demo", "-iterations", 500, "-gpu", "none")
    accuracy = re.search(r"Test accuracy: (\S+)", result.stdout)[1]
    assert float(accuracy) >= 0.8
    scoring = next(line for line in result.stdout.splitlines() if " test -model" in line)
    scored = subprocess.run(shlex.split(scoring), cwd="caffe-demo", capture_output=True, text=True)
    assert float(re.search(r"\] accuracy = (\S+)", scored.stderr)[1]) == pytest.approx(
        float(accuracy)
    )


@pytest.mark.gpu
def test_the_demo_takes_a_gpu_if_there_is_one(capfd, monkeypatch):
    monkeypatch.setattr("caffe_facade.solvers.Solver.run_test", lambda solver: None)  # 200 batches
    assert main(["demo", "-iterations", "2"]) == 0
    assert "2 iterations on GPU 0" in capfd.readouterr().out


def test_the_demo_never_writes_over_an_earlier_one(capfd):
    Path("caffe-demo").mkdir()
    Path("caffe-demo/solver.prototxt").write_text("mine")
    assert main(["demo", "-output", "caffe-demo", "-gpu", "none"]) == 1
    assert main(["demo", "-iterations", "1", "-gpu", "none"]) == 0
    assert "Written to caffe-demo-2" in capfd.readouterr().out
    assert Path("caffe-demo/solver.prototxt").read_text() == "mine"


def test_the_demo_ships_the_lenet_of_the_models_folder():
    def contents(folder):
        return {path.name: path.read_text() for path in (ROOT / folder).glob("*.prototxt")}

    assert contents("caffe_facade/demo/lenet") == contents("models/lenet") != {}
