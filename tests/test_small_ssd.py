import re
import shlex
import shutil
import sys
from pathlib import Path
from runpy import run_path

import numpy as np
from PIL import Image

import caffe_facade as caffe
from caffe_facade.cli import main
from tests.support import ROOT


def shrink(name, edits):
    text = Path(name).read_text()
    for field, value in edits.items():
        text = re.sub(rf"\b{field}: \S+", f"{field}: {value}", text)
    Path(name).write_text(text)


def test_the_commands_of_the_page_teach_the_detector_two_scenes(monkeypatch, capfd):
    for path in (ROOT / "models/small_ssd").glob("*.prototxt"):
        shutil.copy(path, ".")
    shrink("train_val.prototxt", {"batch_size": 2, "source": '"train_lmdb"'})
    shrink("solver.prototxt", {"max_iter": 150, "test_interval": 150, "test_iter": 1})
    monkeypatch.setattr(sys, "argv", ["scenes.py", "scenes", "--train=2", "--test=1"])
    run_path(str(ROOT / "models/scenes.py"), run_name="__main__")
    block = (ROOT / "docs/ssd.md").read_text().split("```")[1]
    for command in re.findall(r"^caffe-facade (.*)", block, re.MULTILINE):
        assert main(shlex.split(command)) == 0

    # A class with no box counts as 0, so each of those in the two scenes can add a tenth.
    truth = [np.loadtxt(f"scenes/boxes/train_0000{n}.txt", ndmin=2) for n in range(2)]
    (score,) = re.findall(r"detection_eval = (\S+)", capfd.readouterr().err)
    assert float(score) > 0.08 * len(set(np.concatenate(truth)[:, 0]))

    net = caffe.Net("deploy.prototxt", "small_ssd_iter_150.caffemodel", caffe.TEST)
    pixels = np.float32(Image.open("scenes/images/train_00000.png"))[..., ::-1].transpose(2, 0, 1)
    found = net.forward(data=(pixels[None] - 64) / 64)["detection_out"][0, 0]
    _, label, _, *corners = found[found[:, 2].argmax()]
    errors = np.abs(truth[0][truth[0][:, 0] == label, 1:] - 80 * np.array(corners))
    assert errors.max(axis=1).min() < 8
