"""The parts that the architectures are written in."""

from collections.abc import Callable
from dataclasses import dataclass

from caffe_facade.net_spec import NetSpec, layers

XAVIER = {"type": "xavier"}
MSRA = {"type": "msra"}


def gaussian(std, **options):
    return {"type": "gaussian", "std": std, **options}


@dataclass(frozen=True)
class Model:
    name: str
    about: str
    build: Callable[["Chain"], None]
    shape: tuple[int, int, int]  # Of one input of the deployed net.
    batches: tuple[int, int]  # For training, and for testing.
    transform: dict
    solver: dict
    sources: tuple[str, str] = ("train_lmdb", "test_lmdb")
    backend: str = "LMDB"
    tops: tuple[str, ...] = ("data", "label")
    # Makes the data layer, if that is not Data: reader(source, batch_size, testing, **options).
    reader: Callable | None = None


class Chain:
    """Adds named layers to `spec`, each on the one before it unless `top` is moved."""

    def __init__(self, names, tops, deployed):
        self.spec, self.top, self.deployed = NetSpec(), tops[0], deployed
        self.spec.tops.update(zip(names, tops, strict=True))
        # For the layers with weights that are added from now on.
        self.filler, self.bias = XAVIER, 0
        self.rates = [{"lr_mult": 1}, {"lr_mult": 2, "decay_mult": 0}]

    def add(self, name, kind, *bottoms, **options):
        options = {key: value for key, value in options.items() if value is not None}
        self.top = self.spec[name] = getattr(layers, kind)(*bottoms or [self.top], **options)
        return self

    def on(self, top):
        self.top = top
        return self

    def conv(self, name, outputs, kernel, stride=None, pad=None, **options):
        window = {"kernel_size": kernel, "stride": stride, "pad": pad or None}
        return self._weighted(name, "Convolution", outputs, **window, **options)

    def dense(self, name, outputs, **options):
        return self._weighted(name, "InnerProduct", outputs, **options)

    def _weighted(self, name, kind, outputs, **options):
        defaults = {"weight_filler": self.filler, "bias_filler": None, "param": self.rates}
        if options.get("bias_term") is False:
            defaults["param"] = None
        elif self.bias:
            defaults["bias_filler"] = {"value": self.bias}
        return self.add(name, kind, num_output=outputs, **defaults | options)

    def relu(self, name):
        return self.add(name, "ReLU", in_place=True)

    def dropout(self, name, ratio=0.5):
        return self.add(name, "Dropout", dropout_ratio=ratio, in_place=True)

    def pool(self, name, kernel=3, stride=2, method="MAX", pad=None):
        return self.add(name, "Pooling", pool=method, kernel_size=kernel, stride=stride, pad=pad)

    def average(self, name):
        return self.add(name, "Pooling", pool="AVE", global_pooling=True)

    def lrn(self, name, size=5, alpha=1e-4, **options):
        return self.add(name, "LRN", local_size=size, alpha=alpha, beta=0.75, **options)

    def batch_norm(self, name, scale_name):
        self.add(name, "BatchNorm", in_place=True)
        undecayed = [{"decay_mult": 0}] * 2
        return self.add(scale_name, "Scale", bias_term=True, param=undecayed, in_place=True)

    def classify(self, top_5=False):
        """End with probabilities, or with a loss and accuracies."""
        if self.deployed:
            return self.add("prob", "Softmax")
        pair, testing = (self.top, self.spec.label), {"phase": "TEST"}
        self.add("accuracy", "Accuracy", *pair, include=testing)
        if top_5:
            self.add("accuracy_top5", "Accuracy", *pair, include=testing, top_k=5)
        return self.add("loss", "SoftmaxWithLoss", *pair)
