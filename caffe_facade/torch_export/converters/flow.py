"""The layers of the forks for optical flow."""

from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call


@converts("Correlation")
def correlation(site: Site, a: str, b: str) -> str:
    options = site.spec.correlation_param
    constructor = call(
        "Correlation",
        kernel_size=options.kernel_size,
        max_shift=options.max_displacement,
        shift_step=options.stride_2,
        stride=options.stride_1,
        padding=options.pad,
    )
    return site.apply(constructor, a, b)


@converts("Grid")
def grid(site: Site, x: str) -> str:
    return call("pixel_grid", x)


@converts("Warp")
def warp(site: Site, x: str, points: str) -> str:
    return call("sample_at" if site.layer.takes_positions else "warp_by", x, points)


@converts("ChannelNorm")
def channel_norm(site: Site, x: str) -> str:
    return call("torch.linalg.vector_norm", x, dim=1, keepdim=True)


@converts("ExpMax")
def exp_max(site: Site, x: str) -> str:
    return f"torch.exp({x} - {x}.amax(1, keepdim=True))"
