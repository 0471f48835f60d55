import pytest

from tests.support import ROOT, run_python

FOLDER = ROOT / "caffe_facade" / "proto"


@pytest.mark.parametrize(
    "way",
    [
        f"sys.path.insert(0, {str(FOLDER)!r}); import caffe_pb2",
        f"sys.path.append({str(FOLDER.parent)!r}); from proto import caffe_pb2",
        f"spec = util.spec_from_file_location('schema', {str(FOLDER / 'caffe_pb2.py')!r}); "
        "spec.loader.exec_module(caffe_pb2 := util.module_from_spec(spec))",
    ],
    ids=["its folder", "the folder above", "its path"],
)
def test_the_schema_has_the_same_classes_however_it_is_imported(way):
    script = f"import sys; from importlib import util; {way}; import caffe_facade as caffe; "
    result = run_python("-c", script + "print(caffe_pb2.Datum is caffe.proto.caffe_pb2.Datum)")
    assert result.stdout == "True\n", result.stderr
