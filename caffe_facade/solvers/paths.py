"""The files that a solver definition names."""

from caffe_facade.proto.caffe_pb2 import SolverParameter


def weight_files(options: SolverParameter) -> list[str]:
    return [path.strip() for listed in options.weights for path in listed.split(",")]
