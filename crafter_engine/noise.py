"""OpenSimplex noise: the opensimplex package's own function, compiled into the engine."""

import types

import numpy as np
from opensimplex import constants, internals

from crafter_engine.jit import jit

SIZE = 256
GRADIENTS = constants.GRADIENTS3.reshape(-1, 3).astype(np.float64)
NOISE = np.dtype([("permutation", np.uint8, SIZE), ("gradients", np.float64, (SIZE, 3))], align=True)


@jit
def project_offset(
    permutation: np.ndarray, gradients: np.ndarray, i: int, j: int, k: int, dx: float, dy: float, dz: float
) -> float:
    """Return the dot product of (dx, dy, dz) and the gradient at lattice point (i, j, k)."""
    row = (permutation[(permutation[i & 255] + j) & 255] + k) & 255
    return gradients[row, 0] * dx + gradients[row, 1] * dy + gradients[row, 2] * dz


# The package's gradient lookup slices an array eight times a sample, which costs more than all its arithmetic.
# This is its `_noise3` bound to the lookup above; the package itself is not modified.
simplex = jit(
    types.FunctionType(internals._noise3.py_func.__code__, {**vars(internals), "_extrapolate3": project_offset})
)


@jit
def seed_noise(noise: np.record, seed: int | np.int64) -> None:
    """Fill a NOISE record as `OpenSimplex(seed)` would: a Fisher-Yates shuffle driven by Knuth's 64-bit generator."""
    for i in range(SIZE):
        noise.permutation[i] = i
    for i in range(SIZE + 2, -1, -1):  # the first three draws are discarded
        seed = np.int64(np.uint64(seed) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407))
        if i < SIZE:
            other = (seed % (i + 1) + 31) % (i + 1)
            noise.permutation[i], noise.permutation[other] = noise.permutation[other], noise.permutation[i]
            for axis in range(3):
                noise.gradients[i, axis] = GRADIENTS[noise.permutation[i] % len(GRADIENTS), axis]


@jit
def sample_noise(noise: np.record, x: float, y: float, layer: float, scale: float) -> float:
    """Return a value between -1 and 1 that varies over `scale` tiles."""
    return simplex(x / scale, y / scale, layer, noise.permutation, noise.gradients)


@jit
def add_layer(noise: np.record, layer: float, scale: float, weight: float, field: np.ndarray) -> None:
    """Add a sample to each tile. One layer per loop keeps the branches predictable, which doubles the speed."""
    for x in range(field.shape[0]):
        for y in range(field.shape[1]):
            field[x, y] += weight * sample_noise(noise, float(x), float(y), layer, scale)
