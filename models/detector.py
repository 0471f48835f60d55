"""A single-shot detector (SSD) for the scenes that scenes.py composes."""

from builder import MSRA, Model, gaussian

from caffe_facade.net_spec import layers

CLASSES = 11  # With the background.
SIDE = 80
TESTING = {"phase": "TEST"}
# The ratios are of width to height, and `flip` adds their inverses. With two squares, that is six.
ASPECT_RATIOS, PRIORS_A_CELL = [1.5, 2.5], 6


def reader(source, batch_size, testing, transform_param, **options):
    """Training sees random windows of the scenes, with their brightness and contrast varied."""
    transform = {**transform_param, "resize_param": {"height": SIDE, "width": SIDE}}
    augmentation = {}
    if not testing:
        transform["emit_constraint"] = {"emit_type": "CENTER"}
        transform["distort_param"] = {
            "brightness_prob": 0.5,
            "brightness_delta": 16,
            "contrast_prob": 0.5,
            "contrast_lower": 0.8,
            "contrast_upper": 1.2,
        }
        window = {"min_scale": 0.8, "min_aspect_ratio": 0.9, "max_aspect_ratio": 1.1}
        constraint = {"min_object_coverage": 0.9}
        sampler = {"sampler": window, "sample_constraint": constraint, "max_trials": 10}
        augmentation["annotated_data_param"] = {"batch_sampler": [sampler | {"max_sample": 1}]}
    data = {"source": source, "batch_size": batch_size, "backend": "LMDB"}
    return layers.AnnotatedData(
        data_param=data, transform_param=transform, **augmentation, **options
    )


def small_ssd(net):
    def block(number, outputs, stride=None):
        net.conv(f"conv{number}", outputs, 3, stride, 1, bias_term=False)
        return net.batch_norm(f"bn{number}", f"scale{number}").relu(f"relu{number}").top

    net.filler = MSRA
    for number, (outputs, stride) in enumerate([(16, 2), (32, 2), (32, None), (64, 2)], 1):
        block(number, outputs, stride)
    block(5, 64)
    # Maps of 10 x 10 and 5 x 5 cells, with the sides of the two square priors of each cell.
    maps = {"conv6": (block(6, 64), 22, 32), "conv7": (block(7, 64, 2), 34, 48)}
    net.filler = gaussian(0.01)
    heads = [predictions(net, name, *settings) for name, settings in maps.items()]
    locations, confidences, priors = (
        net.add(f"mbox_{name}", "Concat", *parts, axis=axis).top
        for name, axis, *parts in zip(("loc", "conf", "priorbox"), (1, 1, 2), *heads, strict=True)
    )
    if net.deployed:
        detections(net, locations, confidences, priors, 0.25)
        return
    objective = {"num_classes": CLASSES, "code_type": "CENTER_SIZE"}
    bottoms = locations, confidences, priors, net.spec.label
    training = {"phase": "TRAIN"}
    net.add("mbox_loss", "MultiBoxLoss", *bottoms, multibox_loss_param=objective, include=training)
    found = detections(net, locations, confidences, priors, 0.02, include=TESTING)
    scoring = {"detection_evaluate_param": {"num_classes": CLASSES}, "include": TESTING}
    net.add("detection_eval", "DetectionEvaluate", found, net.spec.label, **scoring)


def predictions(net, name, features, min_size, max_size):
    """For each prior of a map: four offsets, a score for each class, and the prior itself."""
    tops = []
    for part, values in (f"{name}_loc", 4), (f"{name}_conf", CLASSES):
        net.on(features).conv(part, PRIORS_A_CELL * values, 3, pad=1)
        net.add(f"{part}_perm", "Permute", order=[0, 2, 3, 1])
        tops.append(net.add(f"{part}_flat", "Flatten").top)
    shapes = {"min_size": min_size, "max_size": max_size, "aspect_ratio": ASPECT_RATIOS}
    bottoms = features, net.spec.data
    net.add(f"{name}_priorbox", "PriorBox", *bottoms, **shapes, variance=[0.1, 0.1, 0.2, 0.2])
    return *tops, net.top


def detections(net, locations, confidences, priors, threshold, include=None):
    by_prior = {"dim": [0, -1, CLASSES]}
    net.add("mbox_conf_reshape", "Reshape", confidences, shape=by_prior, include=include)
    net.add("mbox_conf_softmax", "Softmax", axis=2, include=include)
    net.add("mbox_conf_flatten", "Flatten", include=include)
    options = {
        "num_classes": CLASSES,
        "code_type": "CENTER_SIZE",
        "confidence_threshold": threshold,
        "nms_param": {"nms_threshold": 0.45, "top_k": 50},
        "keep_top_k": 20,
    }
    bottoms = locations, net.top, priors
    net.add("detection_out", "DetectionOutput", *bottoms, **options, include=include)
    return net.top


MODELS = {
    "small_ssd": Model(
        "SmallSSD",
        "A single-shot detector of clothes, in the scenes of scenes.py",
        small_ssd,
        (3, SIDE, SIDE),
        (32, 50),
        {"mean_value": 64, "scale": 0.015625},
        {
            "type": "Adam",
            "base_lr": 0.004,
            "momentum": 0.9,
            "lr_policy": "poly",
            "power": 1,
            "weight_decay": 0.0001,
            "max_iter": 2000,
            "display": 100,
            "average_loss": 100,
            "test_iter": [10],
            "test_interval": 500,
            "test_initialization": False,
            "eval_type": "detection",
            "ap_version": "11point",
            "random_seed": 1,
        },
        reader=reader,
    )
}
