"""The baseline: RetrievalGuard (Wu, Zhang and Huang, 2022), with a fixed gallery."""

from math import log, sqrt

from torch import Tensor

from certify.methods.margins import MarginBound
from certify.methods.method import Method
from certify.retrievers import MEAN
from certify.rivals import Floats, Rivals


def margins(rivals: Rivals, means: Tensor) -> Floats:
    return rivals.half_differences(means + rivals.w)


def allowance(n: int, d: int, alpha: float) -> float:
    return sqrt(8 * log(4 * (d + 1) / alpha) / (3 * n))


METHOD = Method(
    "retrievalguard",
    MEAN,
    "embeddings",
    MarginBound(margins, allowance),
    "The baseline. Uses the mean embedding's margin.",
)
