"""Compile caffe.proto into the descriptor and type stubs that the package ships."""

import sys
from pathlib import Path

from grpc_tools import protoc

SOURCE = Path(__file__).with_name("caffe.proto")
PACKAGE = SOURCE.parent.parent / "caffe_facade" / "proto"


def generate(folder: Path) -> int:
    """Write caffe.desc and caffe_pb2.pyi into `folder`, and return protoc's exit status."""
    return protoc.main(
        [
            "protoc",
            f"--proto_path={SOURCE.parent}",
            f"--descriptor_set_out={folder / 'caffe.desc'}",
            f"--pyi_out={folder}",
            SOURCE.name,
        ]
    )


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if len(sys.argv) > 1 else PACKAGE))
