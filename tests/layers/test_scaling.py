from tests.layers.cases import Bottom, Case, apart, both_ways

CASES = [
    *both_ways("Bias", [(2, 3, 4)]),
    Case("Bias", [(2, 3, 4), (2, 3)], "bias_param { axis: 0 }", name="bottom"),
    *both_ways("Scale", [(2, 3, 4)], "scale_param { bias_term: true }"),
    Case("Scale", [(2, 3)], "scale_param { axis: 0 num_axes: -1 }", name="whole"),
    *both_ways("Scale", [(2, 3, 4), (3,)], "scale_param { bias_term: true }", name="bottom"),
    Case("Scale", [(2, 3), ()], name="scalar-bottom"),
    *both_ways("PReLU", [Bottom((2, 3, 4), apart)]),
    Case("PReLU", [Bottom((4, 3), apart)], "prelu_param { channel_shared: true }", name="shared"),
]
