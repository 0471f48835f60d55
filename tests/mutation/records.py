"""Mutants of what data layers read."""

import shutil
from pathlib import Path

import lmdb
import numpy as np

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import Datum
from caffe_facade.tools.image_mean import compute_image_mean
from tests.mutation import edits, seeds
from tests.support import data_layer, write, write_lmdb


def datums():
    """One record of a sound database is changed, as a message or within its encoded image."""
    raw = caffe.io.array_to_datum(seeds.PIXELS[0], 1)
    plain = [raw, caffe.io.array_to_datum(seeds.PIXELS[0] / 255, 1)]
    images = [seeds.encoded(kind) for kind in ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")]
    images += [seeds.encoded("PNG", mode) for mode in ("P", "LA")]
    images += [seeds.encoded("JPEG", "CMYK"), seeds.encoded("JPEG", "L", progressive=True)]
    transforms = ["", seeds.CROP % "mean_value: [1, 2, 3]", seeds.CROP % "force_gray: true"]
    nets = [write(data_layer("db", 2, transform)) for transform in transforms]

    def attempt(trial):
        random = trial.random
        if random.random() < 0.5:
            sound = random.choice(plain)
            content = edits.edit_binary(sound, random)
        else:
            sound = Datum(encoded=True, data=random.choice(images), label=1)
            changed = Datum(encoded=True, data=edits.edit_bytes(sound.data, random), label=1)
            content = random.choice([changed.SerializeToString(), edits.edit_binary(sound, random)])
        trial.write("record", content)
        records = [sound.SerializeToString()] * 3
        records[random.randrange(3)] = content
        shutil.rmtree("db", ignore_errors=True)
        with lmdb.open("db", sync=False) as environment, environment.begin(write=True) as writer:
            for number, record in enumerate(records):
                writer.put(b"%08d" % number, record)
        _read_database(trial, random.choice(nets), 2)

    return attempt


def databases():
    """An LMDB's file is changed. One has a branch page, and the other has overflow pages."""
    write_lmdb("many", np.zeros((200, 1, 2, 2), np.uint8), [0] * 200)
    write_lmdb("large", np.zeros((3, 1, 70, 70), np.uint8), [0] * 3)
    files = [Path(name, "data.mdb").read_bytes() for name in ("many", "large")]
    net = write(data_layer("db", 70))

    def attempt(trial):
        random = trial.random
        content = random.choice(files)
        if random.random() < 0.6:  # A page's header is where most can go wrong.
            at = random.randrange(0, len(content), 4096)
            size = 160 if at < 8192 else 24
            header = edits.edit_bytes(content[at : at + size], random).ljust(size)[:size]
            content = content[:at] + header + content[at + size :]
        else:
            content = edits.edit_bytes(content, random)
        shutil.rmtree("db", ignore_errors=True)
        Path("db").mkdir()
        trial.write("db/data.mdb", content)
        _read_database(trial, net, 3)

    return attempt


def lists():
    seeds.write_data()
    names = {"images": "ImageData", "windows": "WindowData", "parts": "HDF5Data"}
    sound = [
        (name, Path(name).read_bytes(), write(seeds.SOURCES[kind])) for name, kind in names.items()
    ]

    def attempt(trial):
        random = trial.random
        name, content, net = random.choice(sound)
        trial.write(name, random.choice([edits.edit_bytes, edits.edit_tokens])(content, random))
        _read(trial, net, 2)

    return attempt


def hdf5_data():
    seeds.write_data()
    sound = {name: Path(name).read_bytes() for name in ("a.h5", "b.h5")}
    net = write(seeds.SOURCES["HDF5Data"])

    def attempt(trial):
        name = trial.random.choice(list(sound))
        trial.write(name, edits.edit_hdf5(sound[name], trial.random))
        write(trial.random.choice([f"{name}\n", "a.h5\nb.h5\n"]), "parts")
        for other in sound.keys() - {name}:
            Path(other).write_bytes(sound[other])
        _read(trial, net, 2)

    return attempt


def _read_database(trial, net, batches):
    if trial.random.random() < 0.25:
        compute_image_mean("db", "mean", "lmdb")
        trial.reach("accepted")
        trial.reach("ran")
    else:
        _read(trial, net, batches)


def _read(trial, path, batches):
    net = caffe.Net(path, caffe.TRAIN)
    trial.reach("accepted")
    for _ in range(batches):
        net.forward()
    trial.reach("ran")
