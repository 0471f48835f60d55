"""The contender that trains with PyTorch, eagerly. Its layers are a prototxt's, as dictionaries."""

from collections.abc import Callable
from typing import Any

import torch
from recipe import DECAY, MOMENTUM, RATE, fill_weights, random_batch
from torch import nn

Layer = dict[str, Any]


def _convolution(options: Layer) -> nn.Module:
    return nn.LazyConv2d(
        options["num_output"],
        options["kernel_size"][0],
        options.get("stride", [1])[0],
        options.get("pad", [0])[0],
        groups=options.get("group", 1),
        bias=options.get("bias_term", True),
    )


def _pooling(options: Layer) -> nn.Module:
    is_max = options.get("pool", "MAX") == "MAX"
    if options.get("global_pooling"):
        return nn.AdaptiveMaxPool2d(1) if is_max else nn.AdaptiveAvgPool2d(1)
    window = options["kernel_size"], options.get("stride", 1), options.get("pad", 0)
    return (nn.MaxPool2d if is_max else nn.AvgPool2d)(*window, ceil_mode=True)


def _operation(layer: Layer) -> Callable[..., torch.Tensor]:
    match layer["type"]:
        case "Convolution":
            return _convolution(layer["convolution_param"])
        case "InnerProduct":
            outputs = layer["inner_product_param"]["num_output"]
            return nn.Sequential(nn.Flatten(), nn.LazyLinear(outputs))
        case "Pooling":
            return _pooling(layer["pooling_param"])
        case "LRN":
            options = layer["lrn_param"]
            return nn.LocalResponseNorm(options["local_size"], options["alpha"], options["beta"])
        case "BatchNorm":
            return nn.LazyBatchNorm2d()
        case "Scale":  # BatchNorm2d does this one's work too.
            return lambda x: x
        case "ReLU":
            return torch.relu_
        case "Eltwise":
            return torch.add
        case "Concat":
            return lambda *parts: torch.cat(parts, 1)
        case "SoftmaxWithLoss":
            return lambda scores, labels: nn.functional.cross_entropy(scores.flatten(1), labels)
    raise ValueError(f"There is no translation of the layer type {layer['type']}.")


class Net(nn.Module):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self.steps = [(layer, _operation(layer)) for layer in layers]
        self.parts = nn.ModuleList(op for _, op in self.steps if isinstance(op, nn.Module))
        self.last_reader = {name: layer for layer in layers for name in layer["bottom"]}

    def forward(self, **blobs: torch.Tensor) -> torch.Tensor:
        for layer, operation in self.steps:
            # As in a module written by hand, nothing is held once it has been used.
            bottoms = layer["bottom"]
            inputs = (blobs.pop(b) if self.last_reader[b] is layer else blobs[b] for b in bottoms)
            blobs[layer["top"][0]] = operation(*inputs)
        return blobs["loss"]

    def fill(self) -> None:
        for layer, operation in self.steps:
            if layer["type"] in ("Convolution", "InnerProduct"):
                weights, *biases = (p.detach().numpy() for p in operation.parameters())
                fill_weights(layer["name"], weights)
                for bias in biases:
                    bias[...] = 0


def trainer(
    layers: list[Layer],
    gpu: bool,
    channels_last: bool,
    bf16: bool = False,
    data_parallel: bool = False,
) -> Callable[[int], float]:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device = "cuda" if gpu else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shape = tuple(map(int, layers[0]["input_param"]["shape"][0]["dim"]))
    images, labels = map(torch.from_numpy, random_batch(shape))
    net = Net(layers[1:])
    with torch.no_grad():
        net(data=images[:2], label=labels[:2])  # Lazy modules take their sizes from this.
    net.fill()
    net.to(device, memory_format=layout)
    images, labels = images.to(device, memory_format=layout), labels.to(device)
    model = nn.parallel.DistributedDataParallel(net) if data_parallel else net
    optimizer = torch.optim.SGD(net.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def step(count: int) -> float:
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = model(data=images, label=labels)
            loss.backward()
            optimizer.step()
        return loss.item()

    return step
