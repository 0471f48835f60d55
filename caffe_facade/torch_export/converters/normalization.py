"""Layers that divide by a local or a stored measure of size."""

import numpy as np

from caffe_facade.deploy.options import gives_statistics
from caffe_facade.layer_types.forks.normalize import WindowsNormalize
from caffe_facade.layer_types.normalization.batch_norm import ScaledBatchNorm
from caffe_facade.torch_export.module import Weight
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import as_written, call, unless, with_new_axes

_BY_RANK = {4: "nn.BatchNorm2d", 5: "nn.BatchNorm3d"}


def _affine(site: Site, first: int) -> dict[str, Weight]:
    return {"weight": site.weight(first, (-1,)), "bias": site.weight(first + 1, (-1,))}


def _statistics(site: Site, first: int, *divisor: Weight) -> dict[str, Weight]:
    """Caffe's own BatchNorm stores sums, with a `divisor` that is 0 until it has seen a batch."""
    share = np.float32(1)
    if divisor:
        count = divisor[0].values.ravel()[0]
        share = share / count if count else count
    found = {"num_batches_tracked": Weight(np.zeros((), np.int64), is_buffer=True)}
    for index, name in enumerate(["running_mean", "running_var"], first):
        stored = site.weight(index, (-1,))
        sources = tuple(source for weight in (stored, *divisor) for source in weight.sources)
        found[name] = Weight(stored.values * share, sources, is_buffer=True)
    return found


def _normalized(
    site: Site,
    x: str,
    affine: dict[str, Weight],
    statistics: dict[str, Weight],
    decay: float,
    is_frozen: bool,
) -> str:
    """`decay` is the share of the statistics that a batch leaves, so 1 - PyTorch's momentum."""
    rank, momentum = len(site.shape), None
    if not site.layer.use_global_stats:
        kind, statistics = "BatchStatisticsNorm", {}
    elif is_frozen:
        kind = "FrozenBatchNorm"
    else:
        # Caffe's first batch replaces statistics that are unset. At its slow decay, PyTorch's
        # would stay near zero for thousands of batches, so those get PyTorch's own momentum.
        decay = decay if statistics["running_var"].values.any() else 0.9
        kind, momentum = _BY_RANK.get(rank, "nn.BatchNorm1d"), unless(1 - as_written(decay), 0.1)
    channels, eps = site.shape[1] if rank > 1 else 1, unless(site.layer.eps, 1e-5)
    constructor = call(kind, channels, eps=eps, momentum=momentum, affine=None if affine else False)
    module = site.module(constructor, **affine, **statistics)
    if 2 <= rank <= 5:
        return f"{module}({x})"
    return f"{module}({x}.reshape({x}.shape[0], {channels}, -1)).reshape({x}.shape)"


def _absorbed_scale(site: Site) -> dict[str, Weight]:
    """A Scale that follows, with a factor and a bias for each channel, is the affine part."""
    after, rank = site.follower, len(site.shape)
    # Layers that share statistics become one module, but each may have a Scale of its own.
    if not after or after.spec.type != "Scale" or site.shares_weights or rank < 2:
        return {}
    shapes = [blob.shape for blob in after.layer.blobs]
    site.has_absorbed = shapes == [site.shape[1:2]] * 2 and after.spec.scale_param.axis % rank == 1
    return _affine(after, 0) if site.has_absorbed else {}


@converts("BatchNorm")
def batch_norm(site: Site, x: str) -> str:
    options = site.spec.batch_norm_param
    decay = options.moving_average_fraction
    if isinstance(site.layer, ScaledBatchNorm):  # In NVCaffe only the phase counts.
        return _normalized(site, x, _affine(site, 3), _statistics(site, 0), decay, is_frozen=False)
    statistics = _statistics(site, 0, site.weight(2))
    return _normalized(site, x, _absorbed_scale(site), statistics, decay, options.use_global_stats)


@converts("BN", unless=gives_statistics)
def bn(site: Site, x: str) -> str:
    layer, options = site.layer, site.spec.bn_param
    if layer.use_global_stats and not layer.has_statistics:
        return site.apply(call("Scale", site.shape[1]), x, **_affine(site, 0))
    statistics = _statistics(site, 2) if layer.has_statistics else {}
    return _normalized(site, x, _affine(site, 0), statistics, options.momentum, options.frozen)


@converts("MVN")
def mvn(site: Site, x: str) -> str:
    options = site.spec.mvn_param
    constructor = call(
        "MVN",
        across_channels=unless(options.across_channels, False),
        normalize_variance=unless(options.normalize_variance, True),
        eps=unless(options.eps, 1e-9),
    )
    return site.apply(constructor, with_new_axes(x, site.added_axes))


@converts("LRN")
def lrn(site: Site, x: str) -> str:
    options = site.spec.lrn_param
    size, shared = options.local_size, {"alpha": options.alpha, "beta": options.beta}
    if options.norm_region == options.WITHIN_CHANNEL:
        return site.apply(call("WithinChannelLRN", size, **shared), x)
    return site.apply(call("nn.LocalResponseNorm", size, **shared, k=unless(options.k, 1)), x)


@converts("Normalize")
def normalize(site: Site, x: str) -> str:
    if isinstance(site.layer, WindowsNormalize):
        has_norms = len(site.tops) == 2
        order = 1 if site.layer.is_l1 else None
        constructor = call("UnitNorm", p=order, return_norms=unless(has_norms, False))
        # The norms have four axes even where the layer works in place on fewer.
        if has_norms and (missing := 4 - len(site.node.tops[0].shape)):
            site.afterwards.append(f"{site.tops[1]} = {with_new_axes(site.tops[1], missing)}")
        return site.apply(constructor, with_new_axes(x, site.added_axes))
    options, scales = site.spec.norm_param, site.weight(0, (-1,))
    across, eps = unless(options.across_spatial, False), unless(options.eps, 1e-10)
    constructor = call("L2Norm", scales.values.size, across_spatial=across, eps=eps)
    return site.apply(constructor, x, weight=scales)
