"""Puts every signal on one scale, joins them into a score, and takes the thresholds from the gallery's own scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = Mapping[str, NDArray[np.float32]]  # by signal: one for each item, or NaN where it could not be measured

FEWEST_ITEMS = 10

_STRICT_RATE = 0.01  # of whole galleries, rather than items
_HONEST_AMONG_EXCESS = 0.1
_ROUNDS = 8
_FEWEST_ABOVE = 5  # a rarer quantile would be the planted picture's own score, so it is extrapolated
# Two quantiles of n scores tell a slope as well as 0.32 n values of the tail do. The scales are estimated too.
_TELLING = 0.25


@dataclass(frozen=True)
class Scale:
    """On it the gallery's median is 0, and its 90th percentile is 1."""

    median: float
    unit: float

    @classmethod
    def of(cls, values: NDArray[np.float32], least_unit: float) -> "Scale":
        median, high = np.quantile(values, (0.5, 0.9))
        return cls(float(median), max(float(high - median), least_unit))


@dataclass(frozen=True)
class Calibration:
    scales: dict[str, Scale]
    threshold: float  # an honest item exceeds it at the rate of false alarms
    strict_threshold: float  # a whole honest gallery rarely does

    @classmethod
    def of(cls, values: Values, least_units: Mapping[str, float], false_alarms: float, items: int) -> "Calibration":
        """`values` are of a sample of a gallery of `items`, which may hold planted ones. Those would use up the
        false alarms, so any excess of high scores is set aside, and the rest is fitted again."""
        kept = np.ones(len(next(iter(values.values()))), bool)
        for _ in range(_ROUNDS):
            known = {name: own[kept & ~np.isnan(own)] for name, own in values.items()}
            scales = {name: Scale.of(own, least_units[name]) for name, own in known.items() if len(own) >= FEWEST_ITEMS}
            scores = joint_scores(on_scales(values, scales))
            usual = ~_in_excess(scores, scores[kept])
            if usual.sum() < FEWEST_ITEMS or (usual == kept).all():
                break
            kept = usual
        threshold = _quantile(scores[kept], false_alarms)
        return cls(scales, threshold, max(threshold, float(_extrapolated(scores[kept], _STRICT_RATE / items))))


def on_scales(values: Values, scales: Mapping[str, Scale]) -> dict[str, NDArray[np.float32]]:
    """What is below the median, or was not measured, is 0."""
    return {
        name: np.nan_to_num((values[name] - scale.median) / scale.unit).clip(min=0)
        for name, scale in scales.items()
        if name in values
    }


def joint_scores(signals: Values) -> NDArray[np.float32]:
    """One strong signal is enough, and so are several mild ones."""
    return np.linalg.norm(np.stack(list(signals.values())), axis=0)


def _quantile(scores: NDArray[np.float32], rate: float) -> float:
    """A new honest item exceeds the kth highest of n with a chance of k / (n + 1)."""
    k = max(_FEWEST_ABOVE, int(rate * (len(scores) + 1)))
    rarer = max(1.0, k / (len(scores) + 1) / rate)
    return float(np.partition(scores, -k)[-k] + _rise(scores, rarer))


def _in_excess(scores: NDArray[np.float32], usual: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The most of the highest scores of which only a small share would be there by chance (Benjamini–Hochberg)."""
    highest = np.sort(scores)[::-1][: len(scores) // 4]
    bars = _extrapolated(usual, _HONEST_AMONG_EXCESS * np.arange(1, len(highest) + 1) / len(scores))
    return scores >= highest[highest > bars].min(initial=np.inf)


def _extrapolated(scores: NDArray[np.float32], rate: ArrayLike) -> NDArray[np.float64]:
    return np.quantile(scores, 0.9) + _rise(scores, 0.1 / np.asarray(rate))


def _rise(scores: NDArray[np.float32], rarer: ArrayLike) -> NDArray[np.float64]:
    """By how much a score must rise to be that many times rarer.

    In an exponential tail that is slope · ln(rarer). But the slope is only estimated, and a small gallery often
    makes it too small. With an estimate from m values, a new value's tail is Pareto's, and m · (rarer^(1/m) − 1) takes
    the logarithm's place. The two agree in a large gallery."""
    slope = Scale.of(scores, least_unit=1.0).unit / np.log(5)
    m = _TELLING * len(scores)
    return slope * m * (np.power(rarer, 1 / m) - 1)
