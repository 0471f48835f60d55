"""AdamW and the cosine policy, against PyTorch's."""

import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError
from tests.solvers.test_updates import DECAYS, RATES
from tests.support import assert_all_close, lenet_files, lenet_solver, write

# This delta is large enough for its place in the formula to show.
ADAMW = "type: 'AdamW' base_lr: 0.01 weight_decay: 0.5 momentum: 0.8 momentum2: 0.95 delta: 0.01"


@pytest.mark.torch
@pytest.mark.parametrize("by_hand", [False, True])
def test_adamw_is_pytorchs_under_multipliers_clipping_and_iter_size(device, by_hand):
    import torch

    solver = lenet_solver(f"{ADAMW} iter_size: 2 clip_gradients: 0.5")
    assert type(solver) is caffe.AdamWSolver
    twin = caffe.Net("net.prototxt", caffe.TRAIN)
    weights = [torch.tensor(values.copy()) for values in solver.net.params_data]
    groups = [
        {"params": [values], "lr": 0.01 * rate, "weight_decay": 0.5 * decay}
        for values, rate, decay in zip(weights, RATES, DECAYS, strict=True)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=0.01)
    for _ in range(5):
        twin.params_data = [values.numpy() for values in weights]
        twin.clear_param_diffs()
        for _ in range(2):
            twin.forward()
            twin.backward()
        for values, total in zip(weights, twin.params_diff, strict=True):
            values.grad = torch.tensor(total / 2)
        assert torch.nn.utils.clip_grad_norm_(weights, 0.5 / 2) > 0.25  # Caffe clips the sum.
        optimizer.step()
        if by_hand:
            solver.forward_backward()
            solver.compute_update_value()
            solver.update()
            solver.iter += 1
        else:
            solver.step(1)
    assert_all_close(solver.net.params_data, [values.numpy() for values in weights])


@pytest.mark.parametrize(("stated", "beta"), [("", 0.9), ("momentum: 0", 0)])
def test_adamws_momentum_is_pytorchs_unless_stated(stated, beta):
    lenet_files()
    solver = caffe.AdamWSolver(write(f"net: 'net.prototxt' lr_policy: 'fixed' {stated}"))
    solver.net.params_diff[0][...] = 1
    solver.apply_update()
    assert solver.history[0].data == pytest.approx(1 - beta)


def test_adamw_resumes_exactly_within_a_cosine():
    options = f"{ADAMW} lr_policy: 'cosine' warmup_iter: 2 max_iter: 6 snapshot: 3"
    (whole := lenet_solver(options)).solve()
    (resumed := lenet_solver(options)).solve("small_iter_3.solverstate")
    assert_all_close(resumed.net.params_data, whole.net.params_data, 0)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("warmup", [0, 4])
def test_the_cosine_follows_the_warm_up_as_in_pytorch(warmup):
    import torch
    from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

    options = f"max_iter: 12 min_lr: 0.01 warmup_iter: {warmup} warmup_start_lr: 0.005"
    solver = lenet_solver(f"lr_policy: 'cosine' base_lr: 0.05 {options}")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.05)
    schedule = CosineAnnealingLR(optimizer, 12 - warmup, eta_min=0.01)
    if warmup:
        line = LinearLR(optimizer, 0.1, total_iters=warmup)
        schedule = SequentialLR(optimizer, [line, schedule], [warmup])
    for solver.iter in range(13):
        assert solver.lr == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    solver.iter = 20  # Where PyTorch's would have risen again.
    assert solver.lr == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("type: 'AdamW' regularization_type: 'L1'", 'cannot take regularization_type "L1"'),
        ("type: 'AdamW' momentum: 1", "momentum is 1"),
        ("type: 'AdamW' momentum2: -0.5", "momentum2 is -0.5"),
        ("type: 'AdamW' delta: 0", "delta is 0"),
        ("lr_policy: 'cosine'", "max_iter, which is 0"),
        ("lr_policy: 'cosine' max_iter: 5 warmup_iter: 5", "above the warm-up's 5"),
        ("lr_policy: 'cosine' max_iter: 5 min_lr: 1", "0.05 and 1"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, cause):
    with pytest.raises(DefinitionError, match=f"^solver.prototxt: .*{cause}"):
        lenet_solver(options).step(1)
