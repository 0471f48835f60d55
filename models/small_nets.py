"""Nets for MNIST and CIFAR-10."""

from builder import Model, gaussian

from caffe_facade.net_spec import layers


def lenet(net):
    net.rates = [{"lr_mult": 1}, {"lr_mult": 2}]
    net.conv("conv1", 20, 5).pool("pool1", 2).conv("conv2", 50, 5).pool("pool2", 2)
    net.dense("ip1", 500).relu("relu1").dense("ip2", 10).classify()


def siamese(net):
    def tower(twin):
        def shared(name):
            return [{"name": f"{name}_w", "lr_mult": 1}, {"name": f"{name}_b", "lr_mult": 2}]

        net.conv(f"conv1{twin}", 20, 5, param=shared("conv1")).pool(f"pool1{twin}", 2)
        net.conv(f"conv2{twin}", 50, 5, param=shared("conv2")).pool(f"pool2{twin}", 2)
        net.dense(f"ip1{twin}", 500, param=shared("ip1")).relu(f"relu1{twin}")
        net.dense(f"ip2{twin}", 10, param=shared("ip2"))
        return net.dense(f"feat{twin}", 2, param=shared("feat")).top

    if net.deployed:
        tower("")
        return
    images = net.spec.data, net.spec.data_p = layers.Slice(net.top, name="slice_pair", ntop=2)
    features = []
    for image, twin in zip(images, ("", "_p"), strict=True):
        net.on(image)
        features.append(tower(twin))
    net.add("loss", "ContrastiveLoss", *features, net.spec.sim, margin=1)


def autoencoder(net):
    net.filler = gaussian(1, sparse=15)
    pixels = net.add("flatdata", "Flatten").top
    for number, width in enumerate((1000, 500, 250), 1):
        net.dense(f"encode{number}", width).add(f"encode{number}neuron", "Sigmoid")
    net.dense("encode4", 30)
    for number, width in (4, 250), (3, 500), (2, 1000):
        net.dense(f"decode{number}", width).add(f"decode{number}neuron", "Sigmoid")
    logits = net.dense("decode1", 28 * 28).top
    picture = net.add("decode1neuron", "Sigmoid").top
    if not net.deployed:
        net.add("cross_entropy_loss", "SigmoidCrossEntropyLoss", logits, pixels)
        net.add("l2_error", "EuclideanLoss", picture, pixels, loss_weight=0)


def cifar10(net, full):
    def normalize(name):
        if full:
            net.lrn(name, 3, 5e-5, norm_region="WITHIN_CHANNEL")

    net.filler = gaussian(0.01)
    net.conv("conv1", 32, 5, pad=2, weight_filler=gaussian(0.0001)).pool("pool1").relu("relu1")
    normalize("norm1")
    net.conv("conv2", 32, 5, pad=2).relu("relu2").pool("pool2", method="AVE")
    normalize("norm2")
    net.conv("conv3", 64, 5, pad=2).relu("relu3").pool("pool3", method="AVE")
    if full:  # Strong decay on the last layer is this net's regulariser.
        net.dense("ip1", 10, param=[{"decay_mult": 250}, net.rates[1]])
    else:
        net.filler = gaussian(0.1)
        net.dense("ip1", 64).dense("ip2", 10)
    net.classify()


MNIST = {"shape": (1, 28, 28), "transform": {"scale": 1 / 256}}
INVERSE = {"base_lr": 0.01, "lr_policy": "inv", "gamma": 0.0001, "power": 0.75, "momentum": 0.9}
CIFAR = {
    "shape": (3, 32, 32),
    "batches": (100, 100),
    "transform": {"mean_file": "mean.binaryproto"},
    "sources": ("cifar10_train_lmdb", "cifar10_test_lmdb"),
}
REPORTS = {"display": 100, "test_interval": 500, "test_iter": 100}
STEPS = {"lr_policy": "multistep", "gamma": 0.1, "momentum": 0.9, **REPORTS}

MODELS = {
    "lenet": Model(
        "LeNet",
        "LeNet for 28x28 grey images in ten classes",
        lenet,
        batches=(64, 100),
        solver=dict(INVERSE | REPORTS, max_iter=2000, weight_decay=0.0005, random_seed=1),
        **MNIST,
    ),
    "siamese": Model(
        "Siamese",
        "LeNet as a map from 28x28 grey images to a plane, where those of one class lie close",
        siamese,
        batches=(64, 100),
        solver=dict(INVERSE | REPORTS, max_iter=50000, snapshot=5000),
        sources=("train_leveldb", "test_leveldb"),
        backend="LEVELDB",
        tops=("pair_data", "sim"),
        **MNIST,
    ),
    "autoencoder": Model(
        "Autoencoder",
        "An autoencoder that squeezes 28x28 grey images through 30 numbers",
        autoencoder,
        shape=(1, 28, 28),
        batches=(100, 100),
        transform={"scale": 1 / 255},
        solver=dict(
            STEPS, base_lr=0.01, stepvalue=[10000, 20000], max_iter=30000, weight_decay=0.0005
        ),
        tops=("data",),
    ),
    "cifar10_quick": Model(
        "CIFAR10_quick",
        "A small net for CIFAR-10",
        lambda net: cifar10(net, full=False),
        solver=dict(STEPS, base_lr=0.001, stepvalue=4000, max_iter=5000, weight_decay=0.004),
        **CIFAR,
    ),
    "cifar10_full": Model(
        "CIFAR10_full",
        "A net for CIFAR-10 with local response normalisation",
        lambda net: cifar10(net, full=True),
        solver=dict(
            STEPS,
            base_lr=0.001,
            stepvalue=[60000, 65000],
            max_iter=70000,
            weight_decay=0.004,
            snapshot=10000,
        ),
        **CIFAR,
    ),
}
