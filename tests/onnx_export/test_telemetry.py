import os

import pytest

from tests.support import inputs, layer, run_python, write

# It stands in for ONNX Runtime, so that no test ever runs the real one with its telemetry on.
STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("events off")
def SessionOptions():
    raise SystemExit
"""


@pytest.mark.parametrize(
    ("chosen", "before", "expected"),
    [
        (None, "", ["imported with 1", "events off"]),
        ("", "", ["imported with 1", "events off"]),
        ("0", "", ["imported with 0"]),
        (None, "import onnxruntime; ", ["imported with None", "events off"]),
    ],
)
def test_telemetry_is_off_unless_the_user_has_chosen(monkeypatch, chosen, before, expected):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if chosen is not None:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen)
    write(STAND_IN, "onnxruntime.py")
    net = write(inputs(x=(1, 2)) + layer("ReLU"))
    script = f"{before}import caffe_facade; caffe_facade.export_onnx('{net}', None, 'net.onnx')"
    result = run_python("-c", script)
    assert result.stdout.splitlines() == expected, result.stderr


def test_the_tests_run_without_telemetry():
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
