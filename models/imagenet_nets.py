"""Nets for ImageNet's 1,000 classes."""

from builder import MSRA, Model, gaussian

CLASSES = 1000
TRAIN_IMAGES, TEST_IMAGES = 1_281_167, 50_000
MEAN = [104, 117, 123]  # Blue, green, red.


def alexnet(net):
    small_bias = {"bias_filler": {"value": 0.1}}
    net.filler = gaussian(0.01)
    net.conv("conv1", 96, 11, 4).relu("relu1").lrn("norm1").pool("pool1")
    net.conv("conv2", 256, 5, pad=2, group=2, **small_bias).relu("relu2").lrn("norm2").pool("pool2")
    net.conv("conv3", 384, 3, pad=1).relu("relu3")
    net.conv("conv4", 384, 3, pad=1, group=2, **small_bias).relu("relu4")
    net.conv("conv5", 256, 3, pad=1, group=2, **small_bias).relu("relu5").pool("pool5")
    dense_head(net, weight_filler=gaussian(0.005), **small_bias)


def vgg16(net):
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for number in range(1, depth + 1):
            net.conv(f"conv{stage}_{number}", width, 3, pad=1).relu(f"relu{stage}_{number}")
        net.pool(f"pool{stage}", 2)
    dense_head(net)


def dense_head(net, **options):
    for number in 6, 7:
        net.dense(f"fc{number}", 4096, **options).relu(f"relu{number}").dropout(f"drop{number}")
    net.dense("fc8", CLASSES).classify(top_5=True)


def nin(net):
    def perceptron(names, widths, *window):
        for name, width, shape in zip(names.split(), widths, [window, [1], [1]], strict=True):
            net.conv(name, width, *shape).relu(f"relu_{name}")
        return net

    perceptron("conv1 cccp1 cccp2", [96] * 3, 11, 4).pool("pool0")
    perceptron("conv2 cccp3 cccp4", [256] * 3, 5, None, 2).pool("pool2")
    perceptron("conv3 cccp5 cccp6", [384] * 3, 3, None, 1).pool("pool3").dropout("drop")
    perceptron("conv4-1024 cccp7-1024 cccp8-1024", [1024, 1024, CLASSES], 3, None, 1)
    net.average("pool4").classify(top_5=True)


# The outputs of each module's 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj layers.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet(net):
    def conv(scope, name, width, kernel=1):
        net.conv(f"{scope}/{name}", width, kernel, pad=kernel // 2)
        return net.relu(f"{scope}/relu_{name}").top

    def inception(scope, plain, to_3x3, from_3x3, to_5x5, from_5x5, pooled):
        start, ends = net.top, [conv(scope, "1x1", plain)]
        for kernel, reduced, width in (3, to_3x3, from_3x3), (5, to_5x5, from_5x5):
            net.on(start)
            conv(scope, f"{kernel}x{kernel}_reduce", reduced)
            ends.append(conv(scope, f"{kernel}x{kernel}", width, kernel))
        net.on(start).pool(f"{scope}/pool", stride=1, pad=1)
        net.add(f"{scope}/output", "Concat", *ends, conv(scope, "pool_proj", pooled))

    def side_classifier(scope):
        trunk = net.top
        net.pool(f"{scope}/ave_pool", 5, 3, "AVE")
        conv(scope, "conv", 128)
        net.dense(f"{scope}/fc", 1024).relu(f"{scope}/relu_fc").dropout(f"{scope}/drop_fc", 0.7)
        scores = net.dense(f"{scope}/classifier", CLASSES).top
        net.add(f"{scope}/loss", "SoftmaxWithLoss", scores, net.spec.label, loss_weight=0.3)
        net.on(trunk)

    net.bias = 0.2
    net.conv("conv1/7x7_s2", 64, 7, 2, 3).relu("conv1/relu_7x7")
    net.pool("pool1/3x3_s2").lrn("pool1/norm1")
    conv("conv2", "3x3_reduce", 64)
    conv("conv2", "3x3", 192, 3)
    net.lrn("conv2/norm2")
    for module, widths in INCEPTIONS.items():
        if module.endswith("a"):
            net.pool(f"pool{int(module[0]) - 1}/3x3_s2")
        inception(f"inception_{module}", *widths)
        if module in ("4a", "4d") and not net.deployed:
            side_classifier("loss1" if module == "4a" else "loss2")
    net.average("pool5/7x7_s1").dropout("pool5/drop_7x7_s1", 0.4)
    net.dense("loss3/classifier", CLASSES).classify(top_5=True)


def resnet50(net):
    def conv(name, width, kernel, stride=None):
        net.conv(f"res{name}", width, kernel, stride, kernel // 2, bias_term=False)
        return net.batch_norm(f"bn{name}", f"scale{name}")

    net.filler = MSRA
    net.conv("conv1", 64, 7, 2, 3).batch_norm("bn_conv1", "scale_conv1").relu("conv1_relu")
    net.pool("pool1")
    for stage, blocks in enumerate(["abc", "abcd", "abcdef", "abc"], 2):
        width = 16 * 2**stage
        for letter in blocks:
            block, shortcut = f"{stage}{letter}", net.top
            stride = 2 if letter == "a" and stage > 2 else None
            if letter == "a":
                start, shortcut = shortcut, conv(f"{block}_branch1", 4 * width, 1, stride).top
                net.on(start)
            conv(f"{block}_branch2a", width, 1, stride).relu(f"res{block}_branch2a_relu")
            conv(f"{block}_branch2b", width, 3).relu(f"res{block}_branch2b_relu")
            residual = conv(f"{block}_branch2c", 4 * width, 1).top
            net.add(f"res{block}", "Eltwise", shortcut, residual).relu(f"res{block}_relu")
    net.average("pool5").dense("fc1000", CLASSES, weight_filler=gaussian(0.01)).classify(top_5=True)


def mobilenet(net):
    def conv(name, width, kernel, stride=None, group=None):
        net.conv(f"conv{name}", width, kernel, stride, kernel // 2, group=group, bias_term=False)
        net.batch_norm(f"conv{name}/bn", f"conv{name}/scale").relu(f"relu{name}")

    net.filler, width = MSRA, 32
    conv("1", width, 3, 2)
    for block in ["2_1", "2_2", "3_1", "3_2", "4_1", "4_2", *(f"5_{n}" for n in range(1, 7)), "6"]:
        halves = block in ("2_2", "3_2", "4_2", "5_6")
        conv(f"{block}/dw", width, 3, 2 if halves else None, group=width)
        width *= 2 if halves or block == "2_1" else 1
        conv(f"{block}/sep", width, 1)
    net.average("pool6").conv("fc7", CLASSES, 1, weight_filler=gaussian(0.01)).classify(top_5=True)


def model(name, build, batch, iter_size, rate, decay, crop=224, **transform):
    """All train for 90 epochs, with a tenth of the rate after every 30."""
    epoch = round(TRAIN_IMAGES / (batch * iter_size), -3)
    solver = {"base_lr": rate, "lr_policy": "step", "gamma": 0.1, "stepsize": 30 * epoch}
    solver |= {"max_iter": 90 * epoch, "iter_size": iter_size}
    solver |= {"momentum": 0.9, "weight_decay": decay, "display": 40, "average_loss": 40}
    solver |= {"test_interval": epoch, "test_iter": TEST_IMAGES // 25}
    solver |= {"test_initialization": False, "snapshot": 2 * epoch}
    transform = {"crop_size": crop, "mirror": True, "mean_value": MEAN, **transform}
    about = f"{name} for ImageNet"
    return Model(name, about, build, (3, crop, crop), (batch, 25), transform, solver)


MODELS = {
    "alexnet": model("AlexNet", alexnet, 256, 1, rate=0.01, decay=0.0005, crop=227),
    "nin": model("NiN", nin, 128, 1, rate=0.01, decay=0.0005),
    "googlenet": model("GoogLeNet", googlenet, 32, 1, rate=0.01, decay=0.0002),
    "vgg16": model("VGG-16", vgg16, 32, 8, rate=0.01, decay=0.0005),
    "resnet50": model("ResNet-50", resnet50, 32, 8, rate=0.1, decay=0.0001),
    "mobilenet": model("MobileNet", mobilenet, 64, 4, rate=0.1, decay=0.00004, scale=0.017),
}
