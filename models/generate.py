"""Writes every model's three files, and the demo's copy of LeNet.

Usage: python models/generate.py [ROOT], where ROOT is by default the repository.
"""

import sys
from pathlib import Path

import detector
import imagenet_nets
import segmenter
import small_nets
from builder import Chain
from google.protobuf import text_format

from caffe_facade.net_spec import assign_proto, layers
from caffe_facade.proto.caffe_pb2 import SolverParameter

LINE_LENGTH = 100


def data_tops(model, phase):
    testing = phase == "TEST"
    # Caffe mirrors at random in both phases.
    transform = {k: v for k, v in model.transform.items() if not (testing and k == "mirror")}
    source, batch_size = model.sources[testing], model.batches[testing]
    options = {"transform_param": transform, "include": {"phase": phase}, "ntop": len(model.tops)}
    if model.reader:
        tops = model.reader(source, batch_size, testing, **options)
    else:
        tops = layers.Data(source=source, backend=model.backend, batch_size=batch_size, **options)
    return tops if len(model.tops) > 1 else [tops]


def train_val(model):
    train, test = (Chain(model.tops, data_tops(model, phase), False) for phase in ("TRAIN", "TEST"))
    model.build(train)
    net = train.spec.to_proto()
    net.layer.insert(1, test.spec.to_proto().layer[0])
    return net_text(model, net, f"{model.about}.")


def deploy(model):
    chain = Chain(["data"], [layers.Input(shape={"dim": [1, *model.shape]})], True)
    model.build(chain)
    steps = ["It expects pixels of 0 to 255"]
    if mean := model.transform.get("mean_value") or model.transform.get("mean_file"):
        steps.append(f"in BGR order, less {mean}")
    if scale := model.transform.get("scale"):
        steps.append(f"times {scale:g}")
    comment = f"{model.name} for use from Python.\n# {', '.join(steps)}."
    return net_text(model, chain.spec.to_proto(), comment)


def solver(model, folder):
    lines = [
        f"# Run from the folder that holds these files, {' and '.join(model.sources)}.",
        'net: "train_val.prototxt"',
    ]
    for name, value in {**model.solver, "snapshot_prefix": folder}.items():
        setting = SolverParameter()
        assign_proto(setting, name, value)
        lines += lines_of(setting)
    return "\n".join(lines) + "\n"


def net_text(model, net, comment):
    return "\n".join([f"# {comment}", f'name: "{model.name}"', *map(layer_text, net.layer)]) + "\n"


def layer_text(layer):
    """On one line if it fits, and otherwise with a line for each field."""
    fields = [""]
    for line in lines_of(layer):
        if fields[-1].count("{") == fields[-1].count("}"):
            fields.append(line)
        else:
            fields[-1] += f" {line.strip()}"
    whole = f"layer {{{' '.join(fields)} }}"
    return whole if len(whole) <= LINE_LENGTH else "layer {" + "\n  ".join(fields) + "\n}"


def lines_of(message):
    return [line.removesuffix(".0") for line in text_format.MessageToString(message).splitlines()]


def main(root):
    models = small_nets.MODELS | imagenet_nets.MODELS | segmenter.MODELS | detector.MODELS
    for name, model in models.items():
        texts = {"train_val": train_val(model), "deploy": deploy(model)}
        texts["solver"] = solver(model, name)
        for parent in ["models", "caffe_facade/demo"] if name == "lenet" else ["models"]:
            (root / parent / name).mkdir(parents=True, exist_ok=True)
            for stem, text in texts.items():
                (root / parent / name / f"{stem}.prototxt").write_text(text, newline="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent)
