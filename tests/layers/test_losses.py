from tests.layers.cases import Bottom, Case, classes, labels


def near(random, shape):
    return random.uniform(0, 1, shape)


PAIRS = [Bottom((8, 3), near), Bottom((8, 3), near), labels((8,), 2)]
CASES = [
    Case("EuclideanLoss", [(3, 2, 2), (3, 4)]),
    Case("ContrastiveLoss", PAIRS, "contrastive_loss_param { margin: 0.9 }"),
    Case("ContrastiveLoss", PAIRS, "contrastive_loss_param { legacy_version: true }", name="old"),
    Case("SigmoidCrossEntropyLoss", [(3, 4), Bottom((3, 4), near, differentiable=False)]),
    Case(
        "SigmoidCrossEntropyLoss",
        [(3, 4), Bottom((3, 4), classes(3), differentiable=False)],
        "loss_param { ignore_label: 2 normalization: VALID }",
        name="ignoring",
    ),
]
