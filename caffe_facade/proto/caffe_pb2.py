"""Caffe's message classes, built from the descriptor that `make proto` writes.

protoc's own Python output is tied to a protobuf version and registers `caffe.*` in the
process-wide pool. A private pool works on any version, and beside a user's own caffe_pb2.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

_files = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("caffe.desc").read_bytes()
)
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_files.file[0].SerializeToString())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
