"""Random nets with every pass over the op list, against the CPU with hardly any.

`RANDOM_NETS=200` asks for a longer search.
"""

import os

import numpy as np
import pytest

from tests.gpu.nets import classifier, conv, normalized, pool, solver_for
from tests.gpu.support import warnings_in
from tests.support import assert_close, layer, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]


def random_layers(random):
    """Every blob has the image's size. All that nothing else reads are joined for the loss."""
    channels, unread = {"b0": 8}, {"b0"}
    text = conv("data", "b0", 8, 3)
    for number in range(1, 12):
        top, count = f"b{number}", int(random.choice([1, 3, 4, 8]))
        bottom = str(random.choice([*channels, *sorted(unread) * 2]))
        other = str(
            random.choice([name for name in channels if channels[name] == channels[bottom]])
        )
        both, own = f"{bottom} {other}", channels[bottom]
        if bottom in unread and random.random() < 0.5:
            top = bottom
        choices = [
            (layer("ReLU", bottom, top, f"relu_param {{ negative_slope: {count % 2 / 4} }}"), own),
            (layer("ReLU", bottom, top), own),
            (layer("TanH", bottom, top), own),
            (layer("PReLU", bottom, top), own),
            (layer("Dropout", bottom, top), own),
            (layer("BatchNorm", bottom, top), own),
            (layer("Scale", bottom, top, "scale_param { bias_term: true }"), own),
            (layer("Power", bottom, top, "power_param { scale: 0.5 shift: 1 }"), own),
        ]
        if top != bottom:
            operation = random.choice(["SUM coeff: 1 coeff: -2", "SUM", "PROD"])
            mean = pool(other, f"{top}m", "pool: AVE global_pooling: true")
            flat = layer("Flatten", f"{top}m", f"{top}f", name=f"{top}f")
            slices = layer("Slice", bottom, f"{top}l {top}r", "slice_param { slice_point: 1 }", "s")
            choices = [
                *choices[::2],
                (conv(bottom, top, count, count % 4 or 1), count),
                (normalized(bottom, top, count), count),
                (conv(bottom, top, own, 3, f"group: {own}"), own),
                (conv(bottom, top, count, 3, kind="Deconvolution"), count),
                (pool(bottom, top, "pool: AVE kernel_size: 3 pad: 1"), own),
                (layer("LRN", bottom, top, "lrn_param { local_size: 3 alpha: 1 }"), own),
                (layer("Softmax", bottom, top), own),
                (layer("Eltwise", both, top, f"eltwise_param {{ operation: {operation} }}"), own),
                (layer("Eltwise", both, top), own),
                (layer("Concat", both, top), 2 * own),
                (
                    mean
                    + flat
                    + layer("Scale", f"{bottom} {top}f", top, "scale_param { axis: 0 }"),
                    own,
                ),
                *([(slices + layer("Concat", f"{top}r {top}l", top), own)] * (own > 1)),
            ]
        chosen, channels[top] = choices[random.integers(len(choices))]
        text += chosen
        unread = {name for name in unread if f'bottom: "{name}"' not in chosen} | {top}
    return text + layer("Concat", " ".join(sorted(unread)), "all") + classifier("all")


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETS", "2"))))
def test_a_random_net_gets_the_cpus_gradients(seed, monkeypatch, capfd, no_warnings_yet):
    monkeypatch.setenv("CAFFE_FACADE_CHANNELS_LAST", "1")
    random = np.random.default_rng(seed)
    layers, shape = random_layers(random), (int(random.choice([1, 3, 4])), 3, 5, 6)
    steps = []
    for device, reuses in ("cpu", False), ("cuda", True), ("cuda", False):
        solver = solver_for(layers, shape).to(device)
        before = np.concatenate(weights_of(solver.net), axis=None)
        (solver.reuse_memory() if reuses else solver).step(2)
        steps.append(np.concatenate(weights_of(solver.net), axis=None) - before)
    for step in steps[1:]:
        assert_close(step, steps[0], 1e-3)
    assert warnings_in(capfd, "dropped") == []
