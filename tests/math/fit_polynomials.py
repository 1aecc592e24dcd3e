"""Prints the coefficients in src/kernels/math.kiln, lowest power first. Needs mpmath and NumPy."""

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES = 300


def minimax(columns, residual):
    """Lawson's method: least squares, reweighted until the error is level."""
    weights = np.ones(len(residual))
    scale = np.abs(columns).max(axis=0)
    for _ in range(40):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(columns / scale * root[:, None], residual * root)[0] / scale
        weights *= np.abs(columns @ solution - residual) + 1e-300
        weights /= weights.sum()
    return solution


def fit(function, weight, interval, count, dtype):
    """Rounds one coefficient at a time, so that the later ones make up for it."""
    low, high = map(mp.mpf, interval)
    xs = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * NODES)) ** 2 for i in range(NODES)]
    rows = np.array([[weight(x) * x**power for power in range(count)] for x in xs])
    target = np.array([weight(x) * function(x) for x in xs])
    coefficients = np.array([mp.mpf(0)] * count)
    for fixed in range(count):
        for _ in range(2):
            residual = (target - rows @ coefficients).astype(float)
            coefficients[fixed:] += minimax(rows[:, fixed:].astype(float), residual)
        coefficients[fixed] = mp.mpf(float(dtype(float(coefficients[fixed]))))
    error = float(np.abs(target - rows @ coefficients).max()) / np.finfo(dtype).eps
    return [dtype(float(c)) for c in coefficients], error


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def of_ratio(function):
    return lambda t: function(2 * (1 + t) / (1 - t))


# The function, the weight of its error in the result, the interval, and the terms for f32 and f64.
POLYNOMIALS = {
    "exp": (lambda r: (mp.expm1(r) - r) / r**2, abs, (-0.3467, 0.3467), (6, 11)),
    "log": (
        of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z * z / 2,
        (0, 0.0295),
        (3, 8),
    ),
    "sin": (of_root(lambda r: (mp.sin(r) - r) / r**3), abs, (0, 0.81), (4, 7)),
    "cos": (of_root(lambda r: (mp.cos(r) - 1) / r**2), abs, (0, 0.81), (4, 7)),
    "erf": (of_root(lambda x: mp.erf(x) / x - 1), lambda z: 1, (0, 1), (7, 12)),
    "erfc": (
        of_ratio(lambda x: mp.erfc(x) * mp.exp(x * x)),
        of_ratio(lambda x: mp.exp(-x * x)),
        (-1 / 3, 0.5),
        (7, 13),
    ),
}

if __name__ == "__main__":
    for name, (function, weight, interval, counts) in POLYNOMIALS.items():
        for dtype, count in zip((np.float32, np.float64), counts, strict=True):
            coefficients, error = fit(function, weight, interval, count, dtype)
            print(f"{name} {dtype.__name__}, within {error:.2g} eps:", *coefficients)
