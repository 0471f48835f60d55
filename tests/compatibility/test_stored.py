import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import BlobProto
from tests.compatibility import stored
from tests.support import assert_close, data_layer, make_net


@pytest.fixture(autouse=True, params=sorted(stored.RELEASES.iterdir()), ids=lambda path: path.name)
def release(request, clean_slate):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("run", stored.RUNS)
def test_a_released_snapshot_resumes_with_the_same_weights_and_log(run):
    recorded, results = json.loads(Path("results.json").read_text())[run], stored.results(run)
    assert results["saved"] == recorded["saved"]
    assert_close(results["resumed"], recorded["resumed"], 1e-4)
    lines = iter(results["log"])
    assert [line for line in recorded["log"] if line not in lines] == []  # More may come between.


def test_a_released_database_and_mean_hold_their_images():
    images, labels = stored.pictures()
    batch = make_net(data_layer("db", len(images))).forward()
    np.testing.assert_array_equal(batch["data"], images)
    assert batch["label"].tolist() == labels
    mean = BlobProto.FromString(Path("mean.binaryproto").read_bytes())
    assert_close(caffe.io.blobproto_to_array(mean), images.mean(0, keepdims=True))
