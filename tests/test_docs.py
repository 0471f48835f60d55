import re

from PIL import Image

import caffe_facade as caffe
from tests.support import ROOT, inputs, layer, run_python, write


def test_the_layers_page_has_one_row_for_each_registered_type():
    page = (ROOT / "docs/layers.md").read_text("utf-8")
    rows = re.findall(r"^\| `([A-Z]\w+)` \|", page, re.MULTILINE)
    assert sorted(rows) == caffe.layer_type_list()


def test_the_detector_of_the_opencv_guide_finds_the_red_quarter():
    # A prior for each quarter of the image, whose score is the sigmoid of its mean red less 123.
    cells = "pooling_param { pool: AVE kernel_size: 150 stride: 150 }"
    pointwise = "convolution_param {{ num_output: {} kernel_size: 1 }}".format
    detection = "num_classes: 2 code_type: CENTER_SIZE nms_param { nms_threshold: 0.45 }"
    write(
        inputs(data=(1, 3, 150, 150))
        + layer("Pooling", "data", "cells", cells)
        + layer("Convolution", "cells", "offsets", pointwise(4), name="offsets")
        + layer("Flatten", "offsets", "loc", name="loc")
        + layer("Convolution", "cells", "scores", pointwise(2), name="scores")
        + layer("Softmax", "scores", "odds")
        + layer("Permute", "odds", "last", "permute_param { order: [0, 2, 3, 1] }")
        + layer("Flatten", "last", "conf", name="conf")
        + layer("PriorBox", "cells data", "priors", "prior_box_param { min_size: 150 }")
        + layer(
            "DetectionOutput", "loc conf priors", "out", f"detection_output_param {{ {detection} }}"
        ),
        "deploy.prototxt",
    )
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    net.params["scores"][0].data[1, 2] = 1
    net.save("model.caffemodel")
    photo = Image.new("RGB", (600, 400), "blue")
    photo.paste((125, 0, 0), (300, 0, 600, 200))
    photo.save("photo.png")
    script = re.search("```python\n(.*?)```", (ROOT / "docs/opencv.md").read_text("utf-8"), re.S)[1]
    job = run_python(write(script, "detect.py"), "deploy.prototxt", "model.caffemodel", "photo.png")
    assert job.stdout == "class 1, score 0.88, box [300, 0, 600, 200]\n", job.stderr
