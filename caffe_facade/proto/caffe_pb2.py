"""Caffe's message classes, built from the descriptor that `make proto` writes.

protoc's own Python output is tied to a protobuf version and registers `caffe.*` in the
process-wide pool. A private pool works on any version, and beside a user's own caffe_pb2.
"""

import importlib
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

_NAME = "caffe_facade.proto.caffe_pb2"

if __name__ == _NAME:
    _files = descriptor_pb2.FileDescriptorSet.FromString(
        Path(__file__).with_name("caffe.desc").read_bytes()
    )
    _pool = descriptor_pool.DescriptorPool()
    DESCRIPTOR = _pool.AddSerializedFile(_files.file[0].SerializeToString())
    builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
else:
    # A script has put this folder on its path. The messages of a second pool would not mix.
    _real = sys.modules[__name__] = importlib.import_module(_NAME)
    # A loader that was given the file's path keeps this module, whatever `sys.modules` says.
    globals().update({name: value for name, value in vars(_real).items() if name[0] != "_"})
