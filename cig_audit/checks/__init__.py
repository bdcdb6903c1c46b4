"""Is this the retriever that it claims to be? What a run stores of its answers is shortened by a fixed projection."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cig_core.digests import digest

TOLERANCE = {"float32": 1e-4, "bf16": 2e-2}  # by how much rounding may move an answer
_KEPT_DIMENSION = 16


def shortened(points: NDArray[np.float64]) -> NDArray[np.float64]:
    return points @ _projection(points.shape[1])


@cache
def _projection(dimension: int) -> NDArray[np.float64]:
    rng = np.random.Generator(np.random.Philox(key=int(digest("projection", dimension)[:32], 16), counter=0))
    return rng.standard_normal((dimension, _KEPT_DIMENSION)) / _KEPT_DIMENSION**0.5
