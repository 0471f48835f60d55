"""A small net that labels each pixel of the scenes that scenes.py composes."""

from builder import MSRA, Model

from caffe_facade.net_spec import layers

CLASSES = 11
CROP = 72  # Training sees a window of each scene, at a random place.


def segmenter(net):
    """An encoder down to an eighth of the size, and a decoder that adds back the finer features."""

    def block(name, outputs, kernel=3, stride=None, dilation=None):
        pad = kernel // 2 * (dilation or 1)
        net.conv(name, outputs, kernel, stride, pad, dilation=dilation, bias_term=False)
        # Statistics that forget quickly keep up with a short run.
        net.add(f"{name}_bn", "BatchNorm", moving_average_fraction=0.95, in_place=True)
        net.add(f"{name}_scale", "Scale", bias_term=True, in_place=True)
        return net.relu(f"{name}_relu").top

    net.filler = MSRA
    half = block("conv1", 16, stride=2)
    block("conv2_1", 32, stride=2)
    block("conv2_2", 32)
    block("conv3_1", 64, stride=2)
    block("conv3_2", 64)
    block("conv3_3", 64, dilation=2)
    block("conv3_4", 64)
    coarse = block("reduce", 16, kernel=1)
    net.add("enlarge", "Interp", coarse, half)
    net.add("join", "Concat", net.top, half)
    block("fuse", 16, kernel=1)
    net.conv("half_score", CLASSES, 3, pad=1)
    net.add("score", "Interp", net.top, net.spec.data)
    if net.deployed:
        return net.add("prob", "Softmax")
    pair = net.top, net.spec.label
    net.add("accuracy_recall_iou", "SegAccuracy", *pair, include={"phase": "TEST"})
    # Four pixels in five are background.
    weights = {"weight_by_label_freqs": True, "class_weighting": [0.5] + [1] * (CLASSES - 1)}
    return net.add("loss", "SoftmaxWithLoss", *pair, loss_param=weights)


def reader(source, batch_size, testing, **options):
    varied = {} if testing else {"shuffle": True, "crop_height": CROP, "crop_width": CROP}
    settings = {"source": source, "root_folder": "scenes/", "batch_size": batch_size, **varied}
    return layers.DenseImageData(dense_image_data_param=settings, **options)


MODELS = {
    "small_segmenter": Model(
        "SmallSegmenter",
        "Labels each pixel of a scene as background, or as one of ten kinds of clothing",
        segmenter,
        shape=(3, 80, 80),
        # SegAccuracy scores an absent class as 1, so a test batch is large enough to have them all.
        batches=(16, 100),
        transform={"scale": 1 / 64, "mean_value": 64},
        solver={
            "type": "Adam",
            "base_lr": 0.005,
            "momentum": 0.9,
            "lr_policy": "poly",
            "power": 1,
            "max_iter": 3000,
            "display": 100,
            "average_loss": 100,
            "test_iter": [5],
            "test_interval": 1000,
            "test_initialization": False,
            "random_seed": 1,
        },
        sources=("scenes/train_labels.txt", "scenes/test_labels.txt"),
        reader=reader,
    )
}
