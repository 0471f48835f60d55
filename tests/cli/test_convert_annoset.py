import io
import json
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

from caffe_facade.cli import main
from caffe_facade.data.ssd.annotations import read_annotations
from caffe_facade.proto.caffe_pb2 import AnnotatedDatum
from tests.support import write

DETECTION = "-anno_type=detection -label_map_file=map"
# A name, its label, the corners in a 16 x 8 image, and whether it is difficult.
OBJECTS = [("7", 2, [2, 1, 8, 4], 0), ("3", 1, [0, 0, 16, 8], 1), ("7", 2, [4.5, 2, 6, 6], 0)]


def voc(objects=OBJECTS, size="<size><width>16</width><height>8</height></size>"):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    part = f"<part><name>hand</name>{box.format(1, 1, 2, 2)}</part>"  # It is no object.
    elements = (
        f"<object>{part}<name>{name}</name>{box.format(*corners)}"
        f"<difficult>{difficult}</difficult></object>"
        for name, _, corners, difficult in objects
    )
    return f"<annotation>{size}{''.join(elements)}</annotation>"


def coco():
    entries = [
        {"category_id": int(name), "bbox": [x, y, right - x, bottom - y], "iscrowd": crowd}
        for name, _, (x, y, right, bottom), crowd in OBJECTS
    ]
    return json.dumps({"image": {"height": 8, "width": 16}, "annotation": entries})


def text():
    return "".join("{} {} {} {} {}\n".format(label, *corners) for _, label, corners, _ in OBJECTS)


@pytest.fixture(autouse=True)
def picture(clean_slate, random):
    rgb = random.integers(256, size=(8, 16, 3), dtype=np.uint8)
    Image.fromarray(rgb).save("a.png", compress_level=0)
    write("a.png boxes\n", "list")
    write('item { name: "3" label: 1 } item { name: "7" label: 2 display_name: "dog" }', "map")
    write(voc(), "boxes")
    return rgb


def run(flags):
    return main(["convert_annoset", *flags.split(), "./", "list", "db"])


def convert(flags):
    assert run(flags) == 0
    with lmdb.open("db") as environment, environment.begin() as reading:
        return {key.decode(): AnnotatedDatum.FromString(value) for key, value in reading.cursor()}


def rows(record):
    return [
        (
            group.group_label,
            entry.instance_id,
            box.xmin,
            box.ymin,
            box.xmax,
            box.ymax,
            box.difficult,
        )
        for group in record.annotation_group
        for entry in group.annotation
        for box in [entry.bbox]
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("kind", "content"), [("xml", voc), ("json", coco), ("txt", text)])
def test_boxes_are_grouped_by_class_as_fractions_of_the_image(picture, kind, content, encoding):
    Path("boxes").write_text(content(), encoding, newline="\r\n")
    record = convert(f"{DETECTION} -label_type={kind}")["00000000_a.png"]
    assert rows(record) == [
        (2, 0, 2 / 16, 1 / 8, 8 / 16, 4 / 8, False),
        (2, 1, 4.5 / 16, 2 / 8, 6 / 16, 6 / 8, False),
        (1, 0, 0, 0, 1, 1, kind != "txt"),
    ]
    assert record.HasField("type") and record.datum.label == -1
    assert record.datum.data == picture[..., ::-1].transpose(2, 0, 1).tobytes()


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("-resize_height=3 -resize_width=5 -gray", (1, 3, 5)),
        ("-min_dim=12", (3, 12, 24)),
        ("-min_dim=4 -max_dim=20", (3, 8, 16)),
        ("-min_dim=12 -max_dim=20", (3, 10, 20)),
    ],
)
def test_resizing_leaves_the_boxes_on_their_objects(flags, shape):
    write(voc(size=""), "boxes")
    (record,) = convert(f"{DETECTION} -encoded {flags}").values()
    assert (record.datum.channels, record.datum.height, record.datum.width) == shape
    assert Image.open(io.BytesIO(record.datum.data)).size == (shape[2], shape[1])
    assert rows(record)[0][2:6] == (2 / 16, 1 / 8, 8 / 16, 4 / 8)


def test_the_flags_of_the_forks_script_store_a_file_of_the_right_type_as_it_is():
    flags = (
        "--check_label=True --min_dim=0 --max_dim=0 --resize_height=0 --resize_width=0 --gray=False"
        " --backend=lmdb --shuffle=False --check_size=False --encode_type=png --encoded=True"
    )
    (record,) = convert(f"{DETECTION} {flags}").values()
    assert record.datum.encoded and record.datum.data == Path("a.png").read_bytes()


def test_classification_stores_labels_and_no_type():
    write("a.png 4\n", "list")
    (record,) = convert("").values()
    assert record.datum.label == 4 and not record.HasField("type")


def test_names_may_have_spaces_and_files_may_be_empty_or_missing(capsys):
    Path("a b.png").write_bytes(Path("a.png").read_bytes())
    write(text(), "a b.txt")
    write("", "empty")
    write("a b.png a b.txt\n\na.png\tempty\ngone.png empty\na.png gone\n", "list")
    records = convert("-anno_type=detection -label_type=txt")
    counts = {key: len(rows(record)) for key, record in records.items()}
    assert counts == {"00000000_a b.png": 3, "00000001_a.png": 0, "00000003_a.png": 0}
    log = capsys.readouterr().err
    assert "./gone does not exist" in log and "Left out 1 of 4 images" in log


def test_a_stated_size_holds_and_doubtful_boxes_are_logged(capsys):
    objects = [("3", 1, [0, 0, 40, 4], 0), ("3", 1, [5, 0, 4, 4], 0)]
    write(voc(objects, "<size><width>32</width><height>16</height></size>"), "boxes")
    (record,) = convert(DETECTION).values()
    assert rows(record)[0][2:6] == (0, 0, 40 / 32, 4 / 16)
    log = capsys.readouterr().err
    assert "as 32 x 16, but the image has 16 x 8" in log
    assert "reaches beyond the image" in log and "is empty" in log


@pytest.mark.parametrize(
    ("flags", "name", "content", "message"),
    [
        ("", "boxes", voc([("cow", 0, [0, 0, 1, 1], 0)]), "object 1: its class 'cow' is not"),
        ("", "boxes", voc([("3", 1, [0, "1,5", 1, 1], 0)]), "ymin is '1,5', but must be a number"),
        ("", "boxes", voc([("3", 1, [0, 0, 1, 1], "hard")]), "difficult is 'hard'"),
        ("", "boxes", text(), "./boxes: it cannot be read as XML"),
        ("", "boxes", "<html/>", "must be <annotation>"),
        ("-label_type=json", "boxes", '{"annotations": []}', "Each image needs a file of its own"),
        ("-label_type=json", "boxes", '{"annotation": [{"bbox": [1]}]}', "bbox is [1]"),
        ("-label_type=txt", "boxes", "1 0 0 4 4\n1 2 3\n", "./boxes:2: '1 2 3' is not"),
        ("-label_type=txt", "boxes", "1 0.5 0.5 0.2 0.1\n", "as YOLO's labels do"),
        ("", "list", "a.png\n", "list:1: 'a.png' needs"),
        ("-check_label", "map", 'item { name: "3" label: 1 }' * 2, "'3' is given more than once"),
        ("", "map", 'item { name: "3" }', "needs a name and a label"),
        ("-label_map_file=", "map", "", "-label_map_file must give"),
        ("-anno_type=classification", "map", "", "add -anno_type=detection"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_named_and_leaves_no_database(flags, name, content, message, capsys):
    write(content, name)
    before = set(Path().iterdir())
    assert run(f"{DETECTION} {flags}") == 1
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("head", "name", "folder", "encoding"),
    [
        ('<?xml version="1.0" encoding="GB2312"?>', "狗", "图", "gb2312"),
        ("\n<?xml version='1.0' encoding='ISO-8859-1'?>", "Bär", "", "latin-1"),
        ('<?xml version="1.0" encoding="UTF-8"?>', "狗", "", "utf-16"),
        ("", "dog", "Übung", "cp1252"),
    ],
)
def test_xml_is_read_in_the_encodings_that_editors_save(head, name, folder, encoding):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    body = f"<folder>{folder}</folder><object><name>{name}</name>{box}</object>"
    Path("a.xml").write_bytes(f"{head}<annotation>{body}</annotation>".encode(encoding))
    assert read_annotations("a.xml", "xml", {name: 7}).objects == [(7, [1, 2, 3, 4], False)]


def test_a_blank_text_annotation_has_no_objects_in_utf_16_either():
    Path("a.txt").write_text("\r\n", "utf-16")
    assert read_annotations("a.txt", "txt", {}).objects == []
