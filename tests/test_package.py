import ast
from pathlib import Path

from caffe_facade.proto import caffe_pb2
from tests.support import ROOT, run_python

PACKAGE = ROOT / "caffe_facade"
# A part may import only itself and those on later rows.
ORDER = [
    "__main__",
    "cli",
    "__init__ demo",
    "classifier detector draw folding onnx_export tools torch_export",
    "checkout_shims coord_map deploy io pycaffe",
    "_caffe alias",
    "distributed net_spec",
    "solvers pycuda_util",
    "net",
    "layer_types",
    "data engine",
    "blob",
    "formats runtime",
    "user_code",
    "backends proto ranks rng",
    "ops",
    "util",
    "errors",
]
RANKS = {part: rank for rank, row in enumerate(ORDER) for part in row.split()}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for root, *rest in ((module + alias.name).split(".") for alias in node.names):
                if root == "caffe_facade":
                    yield rest[0] if rest and rest[0] in RANKS else "__init__"


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        upward = [p for p in parts_imported_by(path) if p != part and RANKS[p] <= RANKS[part]]
        assert not upward, path


def test_the_shipped_schema_is_the_one_in_proto():
    assert run_python(ROOT / "proto/generate.py", Path.cwd()).returncode == 0
    for name in "caffe.desc", "caffe_pb2.pyi":
        assert Path(name).read_bytes() == (PACKAGE / "proto" / name).read_bytes()


def test_the_schema_loads_beside_a_users_own():
    protoc = run_python(
        "-m", "grpc_tools.protoc", f"-I{ROOT}/proto", "--python_out=.", "caffe.proto"
    )
    assert protoc.returncode == 0
    script = "import caffe_pb2, caffe_facade; print(caffe_pb2.Datum(label=3).SerializeToString())"
    assert run_python("-c", script).stdout.strip() == str(
        caffe_pb2.Datum(label=3).SerializeToString()
    )
