import re

import caffe_facade as caffe
from tests.support import ROOT


def test_the_layers_page_has_one_row_for_each_registered_type():
    page = (ROOT / "docs/layers.md").read_text("utf-8")
    rows = re.findall(r"^\| `([A-Z]\w+)` \|", page, re.MULTILINE)
    assert sorted(rows) == caffe.layer_type_list()
