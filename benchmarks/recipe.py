"""What every contender starts from, and how it learns."""

import numpy as np

RATE, MOMENTUM, DECAY = 1e-4, 0.9, 5e-4
CLASSES = 10  # That labels are drawn from. No net has fewer.


def random_batch(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.standard_normal(shape, np.float32), random.integers(CLASSES, size=shape[0])


def fill_weights(layer: str, weights: np.ndarray) -> None:
    """Such that activations stay near 1. It works in place, to leave peak memory alone."""
    np.random.default_rng(list(layer.encode())).random(dtype=np.float32, out=weights)
    weights -= 0.5
    weights *= 2 * np.sqrt(4 / weights[0].size)
