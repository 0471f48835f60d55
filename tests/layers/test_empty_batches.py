from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

NAMES = "arithmetic", "classification", "losses", "routing", "scaling", "mvn"
NAMES += "fork_arithmetic", "fork_images"
FAMILIES = [import_module(f"tests.layers.test_{name}") for name in NAMES]
FIRST_OF_EACH_TYPE = {
    case.type: case for family in FAMILIES for case in reversed(family.CASES) if case.bottoms
}


@pytest.mark.parametrize("case", FIRST_OF_EACH_TYPE.values(), ids=str)
def test_an_empty_batch_gives_no_loss_and_no_gradient(device, random, case):
    bottoms = list(case.named_bottoms.values())
    items = bottoms[0].shape[0]
    emptied = [replace(b, shape=(0, *b.shape[1:])) if b.shape[0] == items else b for b in bottoms]
    net, values = replace(case, bottoms=emptied).build(random)
    outputs = net.forward(**values)
    net.backward()
    assert not any(map(np.any, [*outputs.values(), *net.params_diff]))
