from tests.layers.cases import Bottom, Case, apart, both_ways, positive


def eltwise(options):
    return f"eltwise_param {{ {options} }}"


def shifted(offset):
    """Bottoms with different offsets never come within a step of each other."""
    return Bottom((3, 4), lambda random, shape: apart(random, shape) + offset)


CASES = [
    *both_ways("Eltwise", [(3, 4)] * 3, eltwise("coeff: [2, -1, 0.5]"), name="sum"),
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
