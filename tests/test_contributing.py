"""Follows CONTRIBUTING.md on a copy of the package."""

import os
import re
import shutil
from pathlib import Path

from tests.support import ROOT, run_python

USE = """
import sys
import numpy as np
import caffe_facade as caffe
from caffe_facade.layer_types import base, registry
from tests.layers.cases import forward, gradients
from tests.support import assert_close, lenet_solver

if sys.argv[1] == "gpu":
    caffe.set_mode_gpu()
x = np.float32([[-3, 0, 1], [4, -1, 2]])
assert_close(forward("Softsign", x=x), x / (1 + abs(x)))
assert_close(gradients("Softsign", "", 2, x=x)[0], 2 / (1 + abs(x)) ** 2)

@registry.register
class RunningSum(base.Layer):
    def reshape(self, bottoms, tops):
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops, bottoms, tops):
        ops.running_sum(bottoms[0].values.read(), out=tops[0].values.overwrite())

assert_close(forward("RunningSum", x=x), x.cumsum(1))

solver = lenet_solver('type: "Signum" weight_decay: 0')
bias = solver.net.params["ip2"][1]
bias.diff[...] = 3, 0, -0.001
solver.apply_update()
assert_close(bias.data, [-0.05, 0, 0.05])
"""


def test_the_layer_the_op_and_the_solver_work(device, tmp_path):
    shutil.copytree(ROOT / "caffe_facade", "caffe_facade", ignore=shutil.ignore_patterns("demo"))
    guide = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    for name, code in re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", guide, re.DOTALL):
        text = Path(name).read_text("utf-8") if os.path.exists(name) else ""
        place = text.index("    def uniform(") if code.startswith(" ") else len(text)
        Path(name).write_text(f"{text[:place]}\n{code}\n{text[place:]}", "utf-8")
    paths = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    # Changed kernels get a cache of their own, which should not outlive the test.
    settings = {"PYTHONPATH": paths, "CAFFE_FACADE_CACHE_CPU": str(tmp_path / "cache")}
    job = run_python("-c", USE, device, env=os.environ | settings)
    assert job.returncode == 0, job.stderr[-3000:]
