"""Mutants of weights, solver states and means."""

from pathlib import Path

import numpy as np

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import BlobProto, NetParameter, SolverState
from tests.mutation import edits, seeds
from tests.support import inputs, layer, make_net, write


def weights():
    text = inputs(data=[2, 2, 3, 3], label=[2])
    text += layer("Convolution", "data", "a", "convolution_param { num_output: 2 kernel_size: 1 }")
    text += layer("BatchNorm", "a", "b") + layer("PReLU", "b", "c", name="block/slope")
    net = make_net(text + seeds.CLASSIFIER.replace('"data"', '"c"'))
    _fill(net, 1)
    net.save("sound")
    net.save_hdf5("sound.h5")
    new, old = NetParameter.FromString(Path("sound").read_bytes()), NetParameter()
    for saved in new.layer:
        blobs = old.layers.add(name=saved.name, type="CONVOLUTION").blobs
        for blob in saved.blobs:
            axes = [1, 1, 1, *blob.shape.dim][-4:]
            blobs.add(num=axes[0], channels=axes[1], height=axes[2], width=axes[3], data=blob.data)
    raw = NetParameter.FromString(new.SerializeToString())
    for blob in (blob for saved in raw.layer for blob in saved.blobs):
        blob.raw_data_type, blob.raw_data = 2, np.array(blob.data, "f2").tobytes()  # FLOAT16.
        del blob.data[:]

    def attempt(trial):
        random = trial.random
        if sound := random.choice([new, new, old, raw, None, None, None]):
            content = edits.edit_binary(sound, random)
        else:
            content = edits.edit_hdf5(Path("sound.h5").read_bytes(), random)
        _fill(net, 2)
        path, strict = trial.write("mutant", content), random.random() < 0.2
        _load(trial, lambda: net.copy_from(path, strict=strict), lambda: _contents(net))
        net.forward()
        trial.reach("ran")

    return attempt


def states():
    """The net has a layer for each kind of mark."""
    seeds.write_data()
    text = seeds.SOURCES["Data"] + seeds.CLASSIFIER + layer("Dropout", "data", "dropped")
    for kind in "ImageData", "WindowData", "HDF5Data":
        source = seeds.SOURCES[kind]
        if kind == "HDF5Data":
            text = text.replace('"data"', '"image"').replace('"label"', '"class"') + source
        else:
            text += source.replace('"data"', f'"{kind}"').replace('"label"', f'"{kind} label"')
    shapes = "shape { dim: [2, 1, 2] } shape { dim: [2, 1] } data_filler { type: 'uniform' }"
    text += layer("DummyData", "", "x cont", f"dummy_data_param {{ {shapes} }}")
    text += layer("RNN", "x cont", "h", "recurrent_param { num_output: 2 }")
    tops = "dropped h data label ImageData WindowData"
    write(text + layer("Silence", tops, ""), "net")
    rest = 'net: "net" base_lr: 1e-6 lr_policy: "multistep" stepvalue: 1 gamma: 0.5 momentum: 0.9'
    rest += " average_loss: 3 display: 1 test_iter: 1 test_interval: 2 snapshot_prefix: 's'"
    for kind in "HDF5", "BINARYPROTO":
        solver = caffe.get_solver(write(f"{rest} snapshot_format: {kind}", "solver"))
        solver.step(2)
        solver.snapshot()
    state = SolverState.FromString(Path("s_iter_2.solverstate").read_bytes())
    solver.step(1)
    solver.snapshot()

    def everything():
        solver.snapshot()
        return [Path(f"s_iter_3.{kind}").read_bytes() for kind in ("solverstate", "caffemodel")]

    def attempt(trial):
        random = trial.random
        match random.randrange(4):
            case 0:
                content = edits.edit_hdf5(Path("s_iter_2.solverstate.h5").read_bytes(), random)
            case 1:
                content = edits.edit_binary(state, random, ["mean", "db", "net"])
            case _:
                changed = SolverState.FromString(state.SerializeToString())
                changed.extras.CopyFrom(edits.edit_fields(state.extras, random))
                content = edits.serialized(changed)
        solver.restore("s_iter_3.solverstate")
        path = trial.write("mutant", content)
        _load(trial, lambda: solver.restore(path), lambda: [solver.iter, *everything()])
        solver.step(2)
        trial.reach("ran")

    return attempt


def means():
    seeds.write_data()
    shaped = BlobProto(shape={"dim": [1, 3, 6, 6]}, double_data=seeds.MEAN.data)
    window = seeds.SOURCES["WindowData"].replace("mirror: true", 'mean_file: "mean"')
    nets = [write(text) for text in (seeds.SOURCES["Data"], window)]

    def attempt(trial):
        random = trial.random
        trial.write("mean", edits.edit_binary(random.choice([seeds.MEAN, shaped]), random))
        net = caffe.Net(random.choice(nets), caffe.TRAIN)
        trial.reach("accepted")
        net.forward()
        trial.reach("ran")

    return attempt


def _load(trial, load, observe):
    before = observe()
    try:
        load()
    except caffe.CaffeError as error:
        assert not isinstance(error, MemoryError), "A small file took all the memory."
        assert observe() == before, "A failed load changed something."
        raise
    trial.reach("accepted")


def _fill(net, value):
    for array in net.params_data:
        array[...] = value


def _contents(net):
    return [(array.shape, array.tobytes()) for array in net.params_data]
