import caffe_facade as caffe
from tests.layers.cases import Case, both_ways, positive

STATISTICS = {"draw_params": positive, "fixed_params": {0, 1, 2}}
CASES = [
    *both_ways("BatchNorm", [(3, 2, 4)], **STATISTICS),
    Case("BatchNorm", [(3, 2, 4)], phase=caffe.TEST, name="stored", **STATISTICS),
    *both_ways("MVN", [(2, 2, 3, 2)]),
    *both_ways(
        "MVN",
        [(2, 3, 2)],
        "mvn_param { across_channels: true normalize_variance: false }",
        name="mean-only",
    ),
]
