"""Training from an LMDB against training on a batch in memory, and decoding against threads.

The LMDBs hold raw images, and each net keeps its own crop, mirror and mean.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from databases import data_layer, write_lmdb
from nets import BATCHES, read_net, training_net
from PIL import Image
from turns import TURN_SECONDS, Contender, seconds_a_step

import caffe_facade as caffe
from caffe_facade.backends.cpu.threads import core_count
from caffe_facade.proto.caffe_pb2 import Datum, NetParameter

DATA_SETS = {
    "lenet": (10000, 1, 28, 28),
    "cifar10_quick": (5000, 3, 32, 32),
    "alexnet": (200, 3, 256, 256),
}
JPEG_BATCH = 64


def compare_sources(name: str, folder: Path, rounds: int) -> None:
    net = training_net(name, BATCHES[name][0])
    with Contender("train_ours") as from_memory, Contender("train_ours") as from_lmdb:
        from_memory.load(str(net))
        net.layer[0].CopyFrom(data_layer(name, folder, DATA_SETS[name]))
        from_lmdb.load(str(net))
        from_memory.step(), from_lmdb.step()
        memory, lmdb = seconds_a_step([from_memory, from_lmdb], rounds)
    cells = f"{memory * 1e3:.2f} | {lmdb * 1e3:.2f} | {lmdb / memory - 1:+.1%}"
    print(f"| {name} | {cells} |", flush=True)


def jpeg(random: np.random.Generator) -> Datum:
    """256 pixels square, and about as large a file as a photograph makes."""
    coarse, content = random.integers(256, size=(24, 24, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(coarse).resize((256, 256)).save(content, "JPEG", quality=90)
    return Datum(data=content.getvalue(), encoded=True)


def images_a_second(definition: Path, threads: int) -> float:
    os.environ["CAFFE_FACADE_THREADS"] = str(threads)
    net = caffe.Net(definition, caffe.TRAIN)
    net.forward()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        net.forward()
        count += JPEG_BATCH
    return count / seconds


def compare_threads(folder: Path, counts: list[int], rounds: int) -> None:
    random = np.random.default_rng(0)
    write_lmdb(folder / "jpeg", (jpeg(random) for _ in range(JPEG_BATCH)))
    layer = read_net("alexnet", "train_val.prototxt").layer[0]
    layer.data_param.source, layer.data_param.batch_size = str(folder / "jpeg"), JPEG_BATCH
    definition = folder / "jpeg.prototxt"
    definition.write_text(str(NetParameter(layer=[layer])))
    turns = [[images_a_second(definition, count) for count in counts] for _ in range(rounds)]
    rates = [statistics.median(found) for found in zip(*turns, strict=True)]
    print("\n| Threads | JPEGs decoded, cropped and mirrored a second | Speed |")
    print("| ---: | ---: | ---: |")
    for count, rate in zip(counts, rates, strict=True):
        print(f"| {count} | {rate:.0f} | {rate / rates[0]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(DATA_SETS), help=" ".join(DATA_SETS))
    parser.add_argument("--rounds", type=int, default=7)
    counts = [count for count in (1, 2, 4, 8) if count <= core_count()]
    parser.add_argument("--threads", type=int, nargs="+", default=counts)
    options = parser.parse_args()
    if unknown := set(options.nets) - set(DATA_SETS):
        parser.error(f"there is no data for {unknown.pop()}")
    caffe.init_log(2)
    print("| Net | From memory, ms | From LMDB, ms | Difference |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.nets:
            compare_sources(name, Path(folder), options.rounds)
        compare_threads(Path(folder), options.threads, options.rounds)


if __name__ == "__main__":
    main()
