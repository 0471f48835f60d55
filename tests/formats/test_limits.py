import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError
from caffe_facade.formats.definitions import read_net
from tests.support import inputs, layer, make_net, write

# Each argument is a file to load, with 256 MiB and 10 seconds of processor time for them all.
CAPPED = """
import resource, sys, time, psutil, caffe_facade as caffe
net = caffe.Net("net", caffe.TEST)
room = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, 2 * [int(time.process_time()) + 10])
for path in sys.argv[1:]:
    try:
        net.copy_from(path) if path.endswith("model") else caffe.Net(path, caffe.TEST)
    except caffe.CaffeError as error:
        print(error)
"""


def sparse(name, opening, size):
    Path(name).write_bytes(opening)
    os.truncate(name, size)
    return name


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_files_past_the_limits_are_refused_quickly_and_in_little_memory():
    write(inputs(x=(1,)), "net")
    # Field 3 as a group, within itself.
    Path("deep.model").write_bytes(b"\x1b" * 100_000 + b"\x1c" * 100_000)
    Path("boastful.model").write_bytes(b"\xa2\x06\xff\xff\xff\xff\x07\0")
    refusals = {
        sparse("large", b"layer {}\n" * 2000, 2**33): "over 16 MiB",
        "/dev/zero": "zero bytes",
        write("layer { " + "a { " * 100_000): "nested more than 50 deep",
        write("layer{}\n" * 200_001): "more than 200,000 blocks",
        write("\n" + " " * 4_000_001 + "a"): ":2: this line has more than 4,000,000",
        write('name: "' + r"\"" * 200_000): "cut short",
        sparse("large.model", b"\xa2\x06\x01\0", 2**31): "over 2,048 MiB",
        "deep.model": "nested more than 100 deep",
        "boastful.model": "cut short",
    }
    command = [sys.executable, "-c", CAPPED, *refusals]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
    for line, (path, words) in zip(job.stdout.splitlines(), refusals.items(), strict=True):
        assert line.startswith(path) and words in line


def test_a_net_the_size_of_resnet_1001_is_read():
    options = "param { lr_mult: 1 } convolution_param { num_output: 64 weight_filler { std: 1 } }"
    text = layer("Convolution", "res4b111_branch2a", "res4b111_branch2b", options)
    assert len(read_net(write(text.replace(" ", "\n    ") * 4500)).layer) == 4500


def test_a_net_with_its_weights_in_the_text_is_read_and_its_errors_are_placed():
    values = np.arange(200_000)
    text = "layer { blobs {\n" + "".join(f"data: {value}\n" for value in values)
    np.testing.assert_array_equal(read_net(write(text + "} }")).layer[0].blobs[0].data, values)
    with pytest.raises(DefinitionError, match=r"^long:200002:3: .* no field named 'tpo'"):
        read_net(write(text + '} tpo: "a" }', "long"))


def test_a_chain_longer_than_pythons_stack_runs():
    count = sys.getrecursionlimit() + 100
    names = ["x", *(f"y{n}" for n in range(count))]
    chain = (layer("ReLU", *names[n : n + 2], name=f"r{n}") for n in range(count))
    net = make_net("force_backward: true " + inputs(x=(2,)) + "".join(chain), caffe.TEST)
    assert net.forward(x=np.array([-1, 3]))[names[-1]].tolist() == [0, 3]
    assert net.backward(**{names[-1]: np.array([5, 7])})["x"].tolist() == [0, 7]
