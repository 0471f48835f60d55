"""The training loop, update rules, rate schedules and snapshots."""

from caffe_facade.solvers.solver import SGDSolver, Solver, get_solver

__all__ = ["SGDSolver", "Solver", "get_solver"]
