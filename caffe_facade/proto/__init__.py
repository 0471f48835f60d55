"""Caffe's protobuf schema."""
