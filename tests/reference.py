"""Slow, obvious float64 versions of the hot ops, from their definitions."""

import itertools
import math

import numpy as np


def convolution(x, weights, dy, stride, pad, dilation, groups):
    """Returns y, and the gradients of sum(y * dy) for x and the weights."""
    x, weights, dy = (np.asarray(a, np.float64) for a in (x, weights, dy))
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad)])
    y, d_padded, d_weights = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(weights)
    outputs, inputs = weights.shape[0] // groups, weights.shape[1]
    for group, tap in itertools.product(range(groups), np.ndindex(*weights.shape[2:])):
        axes = zip(tap, dilation, stride, dy.shape[2:], strict=True)
        window = [slice(t * d, t * d + (size - 1) * s + 1, s) for t, d, s, size in axes]
        ins = (slice(None), slice(group * inputs, (group + 1) * inputs), *window)
        outs = slice(group * outputs, (group + 1) * outputs)
        filters = weights[outs, :, *tap]
        y[:, outs] += np.einsum("oc,nc...->no...", filters, padded[ins])
        d_padded[ins] += np.einsum("oc,no...->nc...", filters, dy[:, outs])
        others = [0, *range(2, x.ndim)]
        d_weights[outs, :, *tap] = np.tensordot(dy[:, outs], padded[ins], (others, others))
    inside = [slice(p, p + size) for p, size in zip(pad, x.shape[2:], strict=True)]
    return y, d_padded[:, :, *inside], d_weights


def pooled_size(size, kernel, stride, pad, padded):
    count = math.ceil((size + 2 * pad - kernel) / stride) + 1
    return count - 1 if padded and (count - 1) * stride >= size + pad else count


def pooling(x, dy, method, kernel, stride, pad):
    """Returns y, the position of each maximum, and the gradient of sum(y * dy)."""
    y, places, dx = np.zeros(dy.shape), np.zeros(dy.shape), np.zeros(x.shape)
    height, width = x.shape[2:]
    positions = np.arange(height * width).reshape(height, width)
    images, channels = np.indices(x.shape[:2])
    for row, column in np.ndindex(*dy.shape[2:]):
        top, left = row * stride[0] - pad[0], column * stride[1] - pad[1]
        bottom, right = min(top + kernel[0], height + pad[0]), min(left + kernel[1], width + pad[1])
        window = np.s_[max(top, 0) : bottom, max(left, 0) : right]
        values = x[:, :, *window].reshape(*x.shape[:2], -1).astype(np.float64)
        if method == "MAX":
            y[..., row, column] = values.max(-1)
            places[..., row, column] = place = positions[window].ravel()[values.argmax(-1)]
            dx[images, channels, place // width, place % width] += dy[..., row, column]
        else:
            area = (bottom - top) * (right - left)
            y[..., row, column] = values.sum(-1) / area
            dx[:, :, *window] += dy[..., row, column, None, None] / area
    return y, places, dx


def lrn(x, dy, axes, size, k, alpha, beta):
    """Returns y, and the gradient of sum(y * dy)."""

    def window_mean(values):
        for axis in axes:
            places = np.arange(values.shape[axis])
            band = (abs(places[:, None] - places) <= size // 2) / size
            values = np.moveaxis(np.tensordot(band, values, (1, axis)), 0, axis)
        return values

    scale = k + alpha * window_mean(x**2)
    through_scale = window_mean(dy * x * scale ** (-beta - 1))
    return x * scale**-beta, dy * scale**-beta - 2 * alpha * beta * x * through_scale
