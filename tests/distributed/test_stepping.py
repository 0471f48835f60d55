"""Every way of stepping a multi-node solver either exchanges or raises."""

import numpy as np
import pytest

from caffe_facade import distributed
from caffe_facade.errors import UsageError
from tests.distributed.nets import make_solver, write_data
from tests.distributed.support import run_ranks
from tests.distributed.test_api import under_each
from tests.distributed.test_strategies import Run, joined
from tests.support import assert_all_close, weights_of


def own_passes(solver):
    solver.net.clear_param_diffs()
    solver.net.forward()
    solver.net.backward()


def solvers_passes(solver):
    solver.forward_backward()


def apply_update(solver):
    solver.apply_update()


def update_in_parts(solver):
    solver.compute_update_value()
    solver.update()
    solver.iter += 1


def own_rule(solver):
    """Momentum, kept where a snapshot finds it."""
    blobs = [blob for blobs in solver.net.params.values() for blob in blobs]
    for blob, velocity in zip(blobs, solver.history, strict=True):
        velocity.data[...] = 0.8 * velocity.data + 0.1 * blob.diff
        blob.data[...] -= velocity.data
    solver.iter += 1


def scaled_diffs(solver):
    for diff in solver.net.params_diff:
        diff *= 0.1
    solver.update()
    solver.iter += 1


WAYS = [
    (passes, update)
    for passes in (own_passes, solvers_passes)
    for update in (apply_update, update_in_parts, own_rule, scaled_diffs)
]


def step_by_hand(solver, passes, update):
    for _ in range(4):
        passes(solver)
        update(solver)
    return weights_of(solver.net)


def step_in_every_way(strategy):
    results = []
    for way in WAYS:
        if solver := joined(Run(strategy, batch=12))[0]:
            try:
                results.append(step_by_hand(solver, *way))
            except UsageError:
                results.append(None)
            distributed.finish(solver)
    return results


@pytest.mark.parametrize(
    ("strategy", "refused"), [("allreduce", [2]), ("average", []), ("server", [2, 3, 6, 7])]
)
def test_ranks_get_the_weights_of_one_process_or_an_error(strategy, refused):
    write_data("small")
    for results in run_ranks(3, step_in_every_way, strategy)[:2]:
        assert [number for number, weights in enumerate(results) if weights is None] == refused
        for way, weights in zip(WAYS, results, strict=True):
            if weights:
                assert_all_close(weights, step_by_hand(make_solver("small", 12), *way))


def unfreeze_and_apply(solver):
    solver.set_lr_mult("conv1", 0)
    step_by_hand(solver, own_passes, apply_update)
    solver.set_lr_mult("conv1", 1)
    return step_by_hand(solver, own_passes, apply_update)


def test_passes_by_hand_follow_a_change_of_lr_mult():
    write_data("small")
    runs = [Run(name, batch=12) for name in ("allreduce", "average", "server")]
    expected = unfreeze_and_apply(make_solver("small", 12))
    for weights in run_ranks(3, under_each, runs, unfreeze_and_apply)[1]:
        assert_all_close(weights, expected)


def count_loosely(solver):
    """Three steps that `iter` learns of at once, and three that it never learns of."""
    for _ in range(3):
        own_passes(solver)
        for data, diff in zip(solver.net.params_data, solver.net.params_diff, strict=True):
            data -= 0.1 * diff
    solver.iter += 3
    first = weights_of(solver.net)
    for _ in range(3):
        solver.forward_backward()
        solver.compute_update_value()
        solver.update()
    return first + weights_of(solver.net)


def test_ranks_average_however_the_script_counts_its_steps():
    write_data("small")
    runs = [Run("average", {"sync_every": 3}, batch=12)]
    (first,), (second,) = run_ranks(2, under_each, runs, count_loosely)
    assert_all_close(first, second, 0)


def take_a_tiny_step(solver):
    held = solver.net.params_diff
    solver.forward_backward()
    solver.compute_update_value()
    step = held[0].copy()
    solver.update()
    return step, held[0].copy()


def test_half_precision_never_rounds_the_step_itself():
    write_data("small")
    runs = [Run(options={"fp16": True}, solver="base_lr: 1e-7", batch=12)]
    ((computed, subtracted),) = run_ranks(2, under_each, runs, take_a_tiny_step)[0]
    assert computed.any()
    np.testing.assert_allclose(subtracted, computed, rtol=1e-6)


def test_a_snapshot_holds_what_a_rule_of_ones_own_keeps_in_the_history():
    write_data("small")
    step_by_hand(first := make_solver("small", 12), own_passes, own_rule)
    first.snapshot()
    (second := make_solver("small", 12)).restore("latest")
    expected = step_by_hand(first, own_passes, own_rule)
    assert_all_close(step_by_hand(second, own_passes, own_rule), expected, 0)
