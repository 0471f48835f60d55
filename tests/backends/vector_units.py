"""A pytest plug-in that has the CPU's kernels written for the unit that VECTOR_UNIT names.

LLVM splits or widens those vectors to what this processor has, so any processor can test any width.
"""

import os
from unittest import mock

from caffe_facade.backends.cache import cache_folder
from caffe_facade.backends.cpu.kernels import translation

UNITS = {"sse": (4, 16), "neon": (4, 32), "avx2": (8, 16), "avx512": (16, 32)}  # Lanes, registers.
_FEATURES = {"sse": "", "neon": "", "avx2": "+avx", "avx512": "+avx512f"}


def pytest_configure():
    unit = os.environ["VECTOR_UNIT"]
    os.environ["CAFFE_FACADE_CACHE_CPU"] = str(cache_folder("cpu", f"tests-for-{unit}"))
    cpu = translation.target_cpu()._replace(features=_FEATURES[unit])
    with (
        mock.patch.object(translation, "target_cpu", lambda: cpu),
        mock.patch("platform.machine", lambda: "aarch64" if unit == "neon" else "x86_64"),
    ):
        from caffe_facade.backends.cpu.kernels import primitives  # noqa: F401 (It reads both.)


def pytest_terminal_summary(terminalreporter):
    from caffe_facade.backends.cpu.kernels.primitives import LANES, REGISTERS

    terminalreporter.write_line(f"lanes and registers: {LANES, REGISTERS}")
