"""Lists everything that keeps a model or a solver from running, without needing its data."""

from caffe_facade.tools.checking.nets import check_model
from caffe_facade.tools.checking.solvers import check_solver

__all__ = ["check_model", "check_solver"]
