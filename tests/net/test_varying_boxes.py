"""SSD's true boxes change in number with every batch, which must not cost a new plan."""

import lmdb
import pytest

import caffe_facade as caffe
from caffe_facade.engine import plan_cache
from caffe_facade.proto.caffe_pb2 import AnnotatedDatum
from tests.support import layer, write


def write_images_with_ever_more_boxes():
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        for count in range(1, 7):
            record = AnnotatedDatum(type=AnnotatedDatum.BBOX)
            record.datum.MergeFrom(type(record.datum)(channels=1, height=1, width=1, data=b"a"))
            group = record.annotation_group.add(group_label=1)
            for _ in range(count):
                box = group.annotation.add().bbox
                box.xmax = box.ymax = 1
            transaction.put(b"%d" % count, record.SerializeToString())


def test_a_new_number_of_boxes_is_not_recorded_again(device, monkeypatch):
    write_images_with_ever_more_boxes()
    source = 'data_param { source: "db" backend: LMDB batch_size: 1 }'
    text = layer("AnnotatedData", "", "x boxes", source)
    for name, count in ("loc", 4), ("conf", 2):
        text += layer(
            "InnerProduct", "x", name, f"inner_product_param {{ num_output: {count} }}", name
        )
    text += layer("PriorBox", "x x", "priors", "prior_box_param { min_size: 1 }")
    text += layer(
        "MultiBoxLoss", "loc conf priors boxes", "y", "multibox_loss_param { num_classes: 2 }"
    )
    solver = caffe.get_solver(write(f'net: "{write(text)}" lr_policy: "fixed" base_lr: 0.001'))
    solver.reuse_memory().step(3)
    before = solver.train_loss
    monkeypatch.setattr(plan_cache, "Plan", lambda *_: pytest.fail("a pass was recorded again"))
    solver.step(3)
    assert solver.net.blobs["boxes"].height == 6 and solver.train_loss < before
