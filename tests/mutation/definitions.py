"""Mutants of net and solver prototxt."""

import re
from collections import defaultdict
from random import Random

import numpy as np
from google.protobuf import text_format

import caffe_facade as caffe
from caffe_facade.formats.definitions import read_net, read_solver
from caffe_facade.formats.prototxt import parse_text
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter
from tests.layers.test_gradients import CASES, FORWARD_CASES
from tests.mutation import edits, seeds
from tests.support import ROOT, SMALL_LENET, inputs, layer, write

# A mutant may ask for any amount of honest work. One that asks for more than this is only built.
MAX_VALUES, MAX_BATCHES = 2**19, 40
FILLERS = ["constant", "gaussian", "uniform", "xavier", "msra", "bilinear", "positive_unitball"]
POLICIES = ["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"]
RULES = ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]
OLD_NETS = [
    """input: "data" input_dim: [2, 1, 5, 5]
    layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: [1, 2]
      weight_decay: [1, 0] param: ["w", "b"] convolution_param { num_output: 4 kernel_size: 3 } }
    layers { name: "relu" type: RELU bottom: "conv" top: "conv" }""",
    """input: "data" input_dim: [2, 1, 5, 5]
    layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "data" top: "pad" }
    layers { layer { name: "conv" type: "conv" num_output: 4 kernelsize: 3 blobs_lr: 1 }
      bottom: "pad" top: "conv" }
    layers { layer { name: "pool" type: "pool" kernelsize: 2 } bottom: "conv" top: "pool" }""",
]


def options():
    """Gives each option of each layer type a boundary value in turn."""
    seeds.write_data()
    write("", "out.h5")
    by_type = _one_layer_nets()
    turns = [(kind, path) for kind, found in by_type.items() for path in _options_of(kind, found)]
    Random(0).shuffle(turns)  # So that a short search meets every family of types.

    def attempt(trial):
        random = trial.random
        kind, (group, field) = turns[trial.number % len(turns)]
        seed, bottoms = random.choice(by_type[kind])
        net = NetParameter.FromString(seed.SerializeToString())
        subject = net.layer[-1]
        if group:
            edits.edit_field(getattr(subject, group), field, random, FILLERS)
        if not group or random.random() < 0.3:
            part = random.choice([subject, net.layer[0].input_param if bottoms else subject])
            part.CopyFrom(edits.edit_fields(part, random, FILLERS))
        _try_net(trial, _as_text(net), bottoms)

    return attempt


def _one_layer_nets():
    """For each type, nets that end in it, each with the description of its inputs."""
    found = defaultdict(list)
    for case in CASES + FORWARD_CASES:
        found[case.type].append((case.text, case.named_bottoms))
    for kind, text in (seeds.SOURCES | seeds.FORK_SOURCES).items():
        found[kind].append((text, {}))
    memory = "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 2 }"
    found["MemoryData"].append((layer("MemoryData", "", "data label", memory), {}))
    output = layer("HDF5Output", "x y", "", 'hdf5_output_param { file_name: "out.h5" }')
    found["HDF5Output"].append((inputs(x=[2, 3], y=[2]) + output, {}))
    assert sorted(found) == caffe.layer_type_list()
    del found["Python"]
    return {
        kind: [(parse_text(text, NetParameter, kind), bottoms) for text, bottoms in texts]
        for kind, texts in found.items()
    }


def _options_of(kind, nets):
    """Pairs of a group such as `pooling_param` and a field of it. One stands for all else."""
    yield None, None
    used = {field.name for net, _ in nets for field, _ in net.layer[-1].ListFields()}
    for group in LayerParameter.DESCRIPTOR.fields:
        is_own = group.name.replace("_", "") == f"{kind.lower()}param"
        if group.name.endswith("_param") and (is_own or group.name in used):
            yield from ((group.name, field) for field in group.message_type.fields)


def nets():
    """Whole nets, changed by the byte, the token or the field."""
    seeds.write_data()
    texts = [source + seeds.CLASSIFIER for source in seeds.SOURCES.values()]
    texts += [inputs(data=[2, 1, 9, 9], label=[2]) + SMALL_LENET, *OLD_NETS]
    for model in "lenet", "autoencoder", "siamese", "cifar10_full":
        text = (ROOT / "models" / model / "deploy.prototxt").read_text("utf-8")
        texts.append(re.sub(r"num_output: \d\d+", "num_output: 4", text))
    words = [*FILLERS, *caffe.layer_type_list()]

    def attempt(trial):
        text = trial.random.choice(texts)
        _try_net(trial, _edit_prototxt(text, NetParameter, trial.random, words), {})

    return attempt


def solvers():
    seeds.write_data()
    net = seeds.SOURCES["Data"] + seeds.CLASSIFIER
    caffe.Net(write(net, "net"), caffe.TRAIN).save("weights")
    texts = []
    for path in sorted(ROOT.glob("models/*/solver.prototxt")):
        solver = text_format.Parse(path.read_text("utf-8"), SolverParameter())
        solver.net, solver.max_iter, solver.snapshot = "net", 3, 2
        solver.test_iter[:] = [1] * len(solver.test_iter)
        texts.append(str(solver))
    inline = f"train_net_param {{ {net} }} test_net: 'net' test_iter: 2 test_interval: 1"
    for policy in POLICIES:
        rates = f'base_lr: 0.01 lr_policy: "{policy}" gamma: 0.5 power: 2 stepsize: 1 stepvalue: 1'
        rest = 'max_iter: 3 display: 1 average_loss: 2 weights: "weights" snapshot_prefix: "s"'
        texts += [f'net: "net" {rates} {rest}', f"{inline} {rates} {rest} iter_size: 2"]

    def attempt(trial):
        random, words = trial.random, [*POLICIES, *RULES, "L1"]
        content = _edit_prototxt(random.choice(texts), SolverParameter, random, words)
        asked = read_solver(trial.write("solver", _confined(content)))
        trial.reach("parsed")
        solver = caffe.get_solver("solver")
        trial.reach("accepted")
        is_small = all(map(_is_small, [solver.net, *solver.test_nets]))
        if is_small and max([asked.iter_size, *asked.test_iter]) <= MAX_BATCHES:
            solver.step(2)
            if asked.max_iter <= MAX_BATCHES:
                solver.solve()
            trial.reach("ran")

    return attempt


def _edit_prototxt(text, kind, random, words):
    edit = random.choice([edits.edit_bytes, edits.edit_tokens, None, None])
    if edit:
        return edit(text.encode(), random)
    return _as_text(edits.edit_fields(text_format.Parse(text, kind()), random, words))


def _as_text(message):
    return text_format.MessageToString(message).encode().replace(edits.NOT_UTF8.encode(), rb"\351")


def _confined(content):
    """With no slash, however spelled, a mutant cannot name a file in another folder."""
    return re.sub(rb"/|\\(0?57|x2f|u0*2f)", b"_", content, flags=re.IGNORECASE)


def _try_net(trial, content, bottoms):
    random = trial.random
    read_net(trial.write("net", _confined(content)))
    trial.reach("parsed")
    if is_trained := random.random() < 0.25:
        solver = caffe.get_solver(write('net: "net" base_lr: 0.1 lr_policy: "fixed"', "solver"))
    net = solver.net if is_trained else caffe.Net("net", random.choice([caffe.TRAIN, caffe.TEST]))
    trial.reach("accepted")
    if not _is_small(net):
        return
    _fill_inputs(net, bottoms, random)
    if is_trained:
        solver.step(1)
    else:
        net.forward()
        net.backward()
    trial.reach("ran")


def _is_small(net):
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    return sum(blob.count for blob in blobs) <= MAX_VALUES


def _fill_inputs(net, bottoms, random):
    numbers = np.random.default_rng(random.getrandbits(32))
    for name in net.inputs:
        data, bottom = net.blobs[name].data, bottoms.get(name)
        fits = bottom and tuple(bottom.shape) == data.shape
        data[...] = (
            bottom.draw(numbers, data.shape) if fits else numbers.integers(2, size=data.shape)
        )
        if data.size and random.random() < 0.1:
            data.flat[random.randrange(data.size)] = random.choice(edits.REALS)
