import numpy as np
import pytest

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, both_ways, forward, gradients, positive
from tests.support import assert_all_close, assert_close


def eltwise(options):
    return f"eltwise_param {{ {options} }}"


def shifted(offset):
    """Bottoms with different offsets never come within a step of each other."""
    return Bottom((3, 4), lambda random, shape: apart(random, shape) + offset)


CASES = [
    # In place, a sum follows Caffe, whose backward pass is not the gradient of its forward pass.
    Case("Eltwise", [(3, 4)] * 3, eltwise("coeff: [2, -1, 0.5]"), name="sum"),
    *both_ways("Eltwise", [(3, 4)] * 3, eltwise("operation: PROD"), name="product"),
    *both_ways(
        "Eltwise",
        [Bottom((3, 4), positive)] * 2,
        eltwise("operation: PROD stable_prod_grad: false"),
        name="unstable-product",
    ),
    *both_ways("Eltwise", [*map(shifted, (0, 0.03, 0.06))], eltwise("operation: MAX"), name="max"),
    *(
        Case(
            "Reduction",
            [Bottom((2, 3, 4), apart)],
            f"reduction_param {{ operation: {operation} axis: {axis} coeff: 0.5 }}",
            name=operation,
        )
        for operation, axis in [("SUM", 0), ("MEAN", 1), ("ASUM", -1), ("SUMSQ", 2)]
    ),
]


@pytest.mark.parametrize("count", [2, 11])
def test_eltwise_combines_any_number_of_bottoms(device, random, count):
    xs, weights = random.uniform(0.5, 2, (count, 5)), np.arange(count) - 3
    arrays = {f"x{number}": x for number, x in enumerate(xs)}
    for option, y, slopes in [
        (f"coeff: {weights.tolist()}", weights @ xs, np.outer(weights, np.ones(5))),
        ("operation: PROD", xs.prod(0), xs.prod(0) / xs),
        ("operation: MAX", xs.max(0), xs == xs.max(0)),
    ]:
        assert_close(forward("Eltwise", eltwise(option), **arrays), y)
        assert_all_close(gradients("Eltwise", eltwise(option), 2, **arrays), 2 * slopes)


def test_a_tie_for_the_maximum_goes_to_the_second_bottom_and_never_to_a_later_one(device):
    diffs = gradients("Eltwise", eltwise("operation: MAX"), 1, a=[1, 1], b=[1, 0], c=[1, 1])
    assert_all_close(diffs, [[0, 1], [1, 0], [0, 0]])


def test_the_gradient_of_a_product_survives_a_zero(device):
    assert_all_close(gradients("Eltwise", eltwise("operation: PROD"), 1, a=[0], b=[3]), [[3], [0]])


def test_a_sum_in_place_loses_its_first_bottom_as_in_caffe_and_says_so(device, capfd):
    assert forward("Eltwise", tops="a", a=[1, 2], b=[10, 20]).tolist() == [10, 20]
    assert "its first bottom does not count" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("option", "b", "message"),
    [
        ("", [[1, 2]], r"'a' has \(2,\) and 'b' has \(1, 2\)"),
        ("coeff: 1", [1, 2], "coeff 1 times"),
        ("operation: PROD coeff: [1, 1]", [1, 2], "a product takes none"),
    ],
)
def test_eltwise_refuses_what_does_not_match(option, b, message):
    with pytest.raises((DefinitionError, ShapeError), match=message):
        forward("Eltwise", eltwise(option), a=[1, 2], b=b)


@pytest.mark.parametrize(("axis", "axes"), [(0, (0, 1, 2)), (-2, (1, 2))])
def test_reduction_sums_the_trailing_axes(device, random, axis, axes):
    x = random.standard_normal((2, 3, 4)) + 1
    sums = {"SUM": x, "MEAN": x / (x.size / x.sum(axes).size), "ASUM": abs(x), "SUMSQ": x**2}
    for operation, terms in sums.items():
        options = f"reduction_param {{ operation: {operation} axis: {axis} coeff: -2 }}"
        assert_close(forward("Reduction", options, x=x), -2 * terms.sum(axes))
