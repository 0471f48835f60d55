"""Follows the tutorial from its first block to its last, on drawings of three shapes."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from caffe_facade.cli import main
from tests.docs.pages import blocks
from tests.support import write

PAGE = "docs/tutorial.md"
SHAPES = {"cross": "line", "disc": "ellipse", "slab": "rectangle"}


def draw_photos(random):
    for name, method in SHAPES.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(40):
            width, height = random.integers(60, 90, 2).tolist()
            left, top, right, bottom = random.integers(4, 16, 4).tolist()
            box = left, top, width - right, height - bottom
            image = Image.new("RGB", (width, height))
            draw, color = ImageDraw.Draw(image), tuple(random.integers(120, 256, 3).tolist())
            getattr(draw, method)(box, fill=color, width=6)
            if name == "cross":
                draw.line((box[0], box[3], box[2], box[1]), fill=color, width=6)
            image.save(f"photos/{name}/{number}.{'jpg' if number % 2 else 'png'}")


def run_commands(text, capfd):
    for program, *arguments in map(shlex.split, text.splitlines()):
        if program == "caffe-facade":  # The others install packages and start TensorBoard.
            log = arguments[-2:] if "2>" in arguments else []
            capfd.readouterr()
            assert main(arguments[: len(arguments) - len(log)]) == 0, capfd.readouterr()
            if log:
                write(capfd.readouterr().err, log[1])


@pytest.mark.torch
def test_the_tutorial_leads_from_images_to_models_that_tell_them_apart(random, capfd):
    import torch

    draw_photos(random)
    scripts = []
    for block in blocks("sh", "protobuf", "python"):
        if not block.place.startswith(PAGE):
            continue
        if block.language == "sh":
            run_commands(block.text, capfd)
        elif block.language == "protobuf":
            write(block.text, "solver.prototxt")
        else:
            scripts.append(runpy.run_path(write(block.text, "script.py")))
    _, ours, onnx = scripts

    assert float(re.findall(r"accuracy = (\S+)", Path("train.log").read_text())[-1]) >= 0.9
    assert Path("train.log.png").exists() and list(Path("runs/first").iterdir())
    assert ours["classes"][ours["probabilities"].argmax()] == ours["path"].parent.name
    np.testing.assert_allclose(onnx["probabilities"][0], ours["probabilities"], atol=1e-5)
    module = runpy.run_path("mine_torch/model.py")["load"]()
    found = module(torch.from_numpy(ours["batch"]))["prob"].detach()
    np.testing.assert_allclose(found[0], ours["probabilities"], atol=1e-5)
