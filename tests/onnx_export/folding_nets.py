"""Nets with layers to fold. Each comes with the types that `fold` leaves, and ONNX's operators."""

from tests.onnx_export.cases import block
from tests.support import inputs, layer

IMAGES = inputs(x=(2, 4, 3, 3))
SHIFTED = "scale_param { bias_term: true }"
FORKED_DROPOUT = "dropout_param { dropout_ratio: 0.25 scale_train: false }"


def conv(bottom="x", top="y", kind="Convolution", extra="", **options):
    options = block("convolution", **{"num_output": 4, "kernel_size": 1} | options)
    return layer(kind, bottom, top, options + extra, f"conv_{top.replace(' ', '_')}")


def product(**options):
    return layer("InnerProduct", options=block("inner_product", num_output=3, **options))


def norm(x="y", between=None, y=None):
    between = between or x
    text = layer("BatchNorm", x, between, name=f"norm_{x}")
    return text + layer("Scale", between, y or between, SHIFTED, f"scale_{x}")


SHARED = 'param { name: "w" }'
NETS = {
    "in place": (conv(bias_term=False) + norm(), "Convolution", "Conv"),
    "apart": (conv(top="a") + norm("a", "b", "y"), "Convolution", "Conv"),
    "all kinds": (
        conv(top="a", group=2)
        + layer("Dropout", "a", "b")
        + layer("Bias", "b", "b")
        + layer("Scale", "b", "c", block("scale", num_axes=0), "scalar")
        + layer("Dropout", "c", "c", FORKED_DROPOUT, "forked")
        + norm("c", "y"),
        "Convolution",
        "Conv",
    ),
    "deconvolution": (
        conv(kind="Deconvolution", num_output=6, group=2, kernel_size=2, bias_term=False) + norm(),
        "Deconvolution",
        "ConvTranspose",
    ),
    "depthwise": (conv(kind="ConvolutionDepthwise") + norm(), "ConvolutionDepthwise", "Conv"),
    "product": (product(bias_term=False) + norm(), "InnerProduct", "Flatten Gemm"),
    "transposed": (product(transpose=True) + norm(), "InnerProduct", "Flatten Gemm"),
    "last axis": (
        product(axis=3) + layer("Scale", "y", "y", block("scale", axis=-1)),
        "InnerProduct",
        "MatMul Add",
    ),
    "other axis": (product(axis=3) + norm(), "InnerProduct Scale", "MatMul Add BatchNormalization"),
    "unit rows": (
        product(normalize=True) + norm(),
        "InnerProduct Scale",
        "Flatten Gemm BatchNormalization",
    ),
    "nvcaffe": (
        conv() + layer("BatchNorm", "y", "y", block("batch_norm", scale_bias=True)),
        "Convolution",
        "Conv",
    ),
    "pspnet": (conv() + layer("BN", "y", "y", block("bn", eps=0.01)), "Convolution", "Conv"),
    "segnet": (conv() + layer("BN", "y", "y", block("bn", bn_mode=1)), "Convolution", "Conv"),
    "alone": (norm("x", "a", "y"), "Scale", "BatchNormalization"),
    "on the input": (norm("x") + conv(), "Scale Convolution", "BatchNormalization Conv"),
    "read twice": (
        conv(top="a") + norm("a", "b") + layer("Eltwise", "a b", "y"),
        "Convolution Scale Eltwise",
        "Conv BatchNormalization Add",
    ),
    "shared": (
        conv(top="a", extra=SHARED) + norm("a") + conv("a", extra=SHARED),
        "Convolution Scale Convolution",
        "Conv BatchNormalization Conv",
    ),
    "two bottoms": (
        conv("x x", "a b") + norm("a"),
        "Convolution Scale",
        "Conv Conv BatchNormalization",
    ),
    "batch statistics": (
        conv() + layer("BatchNorm", "y", "y", block("batch_norm", use_global_stats=False)),
        "Convolution BatchNorm",
        None,
    ),
    "seen through an alias": (
        layer("TanH", "x", "t")
        + layer("Flatten", "t", "f")
        + layer("BatchNorm", "f", "f")
        + layer("Exp", "t", "e")
        + layer("Scale", "f", "f"),
        "TanH Flatten Scale Exp Scale",
        None,
    ),
    "dropout between": (
        layer("TanH", "x", "a") + layer("Dropout", "a", "b") + layer("ReLU", "b", "b"),
        "TanH ReLU",
        None,
    ),
    "dropout at both ends": (
        layer("Dropout", "x", "a") + layer("TanH", "a", "b") + layer("Dropout", "b", "y", name="d"),
        "TanH",
        None,
    ),
    "dropout that scales": (
        layer("TanH") + layer("Dropout", "y", "y", FORKED_DROPOUT),
        "TanH Power",
        "Tanh Mul",
    ),
    "dropout that copies": (
        layer("TanH", "x", "a")
        + layer("Dropout", "a", "b")
        + layer("ReLU", "b", "b")
        + layer("Eltwise", "a b", "y"),
        "TanH Power ReLU Eltwise",
        None,
    ),
    "dropout alone": (layer("Dropout"), "Power", "Identity"),
}
