"""Small sound files, from which mutants are made."""

import io
from pathlib import Path

import h5py
import lmdb
import numpy as np
from PIL import Image

from caffe_facade.proto.caffe_pb2 import AnnotatedDatum, BlobProto
from tests.support import data_layer, layer, write, write_lmdb

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3, 6, 6), dtype=np.uint8)
MEAN = BlobProto(num=1, channels=3, height=6, width=6, data=PIXELS.mean(0).ravel())
CROP = "transform_param { crop_size: 4 mirror: true %s }"
SOURCES = {
    "Data": data_layer("db", 4, CROP % 'mean_file: "mean"'),
    "ImageData": layer(
        "ImageData",
        "",
        "data label",
        'image_data_param { source: "images" batch_size: 4 shuffle: true }'
        + CROP % "mean_value: 9",
    ),
    "WindowData": layer(
        "WindowData",
        "",
        "data label",
        'window_data_param { source: "windows" batch_size: 4 context_pad: 1 }' + CROP % "",
    ),
    "HDF5Data": layer(
        "HDF5Data", "", "data label", 'hdf5_data_param { source: "parts" batch_size: 4 shuffle: 1 }'
    ),
}
_PAIRS = 'source: "pairs" batch_size: 2 new_height: 6 new_width: 6'
_FORK_OPTIONS = {
    "AnnotatedData": 'data_param { source: "boxes" batch_size: 2 backend: LMDB } '
    "annotated_data_param { batch_sampler { sampler { min_scale: 0.5 } } }"
    + CROP
    % "resize_param { height: 5 width: 5 } expand_param { max_expand_ratio: 2 }",
    "DenseImageData": f"dense_image_data_param {{ {_PAIRS} }}",
    "ImageLabelmapData": f"image_data_param {{ {_PAIRS} }}" + CROP % "",
    "ImageSegData": f"image_data_param {{ {_PAIRS} label_type: PIXEL }}"
    + CROP % "scale_factors: 2",
    "VideoData": 'video_data_param { source: "videos" batch_size: 2 modality: RGB }'
    + CROP % "multi_scale: true",
}
FORK_SOURCES = {kind: layer(kind, "", "data label", text) for kind, text in _FORK_OPTIONS.items()}
CLASSIFIER = layer(
    "InnerProduct",
    "data",
    "scores",
    'inner_product_param { num_output: 3 weight_filler { type: "gaussian" std: 0.01 } }',
    "ip",
) + layer("SoftmaxWithLoss", "scores label", "loss")


def encoded(kind, mode="RGB", **options):
    stream = io.BytesIO()
    Image.fromarray(PIXELS[0].transpose(1, 2, 0)).convert(mode).save(stream, kind, **options)
    return stream.getvalue()


def write_data():
    """All that SOURCES and FORK_SOURCES read."""
    write_lmdb("db", PIXELS, [0, 1, 2] * 2)
    Path("mean").write_bytes(MEAN.SerializeToString())
    Path("a.png").write_bytes(encoded("PNG"))
    Path("b c.jpg").write_bytes(encoded("JPEG"))
    write("a.png 0\nb c.jpg 1\na.png 2\n", "images")
    rows = "3\n6\n6\n2\n1 0.9 0 1 4 5\n0 0.1 2 2 3 5\n"
    write(f"# 0\na.png\n{rows}# 1\nb c.jpg\n{rows}", "windows")
    for name, options in ("a.h5", {}), ("b.h5", {"compression": "gzip"}):
        with h5py.File(name, "w") as file:
            file.create_dataset("data", data=PIXELS[:3].astype("f4"), **options)
            file["label"] = [0, 1, 2]
    write("a.h5\nb.h5\n", "parts")
    write("a.png a.png\n", "pairs")
    write(". 1 0\n", "videos")
    Path("image_0001.jpg").write_bytes(encoded("JPEG"))
    record = AnnotatedDatum(datum={"data": encoded("PNG"), "encoded": True}, type="BBOX")
    record.annotation_group.add(group_label=1).annotation.add(bbox={"xmax": 0.5, "ymax": 0.5})
    with lmdb.open("boxes") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"0", record.SerializeToString())
