"""Charts as plain data, and the lines of which they are made. The same data becomes the picture and its CSV."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf
from typing import Any, Literal

import numpy as np

from reports.measures.attacks import Trial
from reports.measures.estimates import Projected
from reports.measures.numbers import Share, not_tried
from reports.measures.views import PLAIN, SmoothingKey, View

SeriesKind = Literal["steps", "line", "attack", "level", "points"]
# Styles. Those before these are the methods', in the run's order.
ATTACKED, TEXT_ONLY = 5, 8
COLOUR_COUNT = 9  # styles that are this far apart share a colour, and differ in their markers
_MOST_CORNERS = 300
_interval = cache(Share.interval)


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: int  # an index into the colours and markers
    kind: SeriesKind
    band: Sequence[tuple[float, float]] = ()
    of_plain: bool = False  # so it is the same under every σ and offset
    projection: str = ""  # where it is an estimate for an n that was not drawn, words that say so

    @property
    def name(self) -> str:
        return f"{self.label}, {self.projection}" if self.projection else self.label


@dataclass(frozen=True)
class Panel:
    title: str
    series: Sequence[Series] = ()
    k: int = 0
    smoothing: SmoothingKey | None = None
    picture: bytes | None = None
    aspect: str = ""  # tells apart the panels of one K and smoothing
    measure: str = ""  # for its y axis, where that is narrower than the chart's
    total: int = 0  # where its shares are shown as counts, what they are shares of

    @property
    def name(self) -> str:
        return f"{self.title}: {self.aspect}" if self.aspect else self.title


@dataclass(frozen=True)
class Axis:
    label: str  # with its unit
    share: bool = False  # from 0 to 1
    log: bool = False
    ticks: Sequence[float] = ()  # it is then logarithmic above the first, and linear below so that it can start at 0
    names: Sequence[str] = ()  # of the places 0, 1, 2 and so on, where it counts nothing
    of_radii: bool = False  # it ends soon after the certified radii do, however far the attacks went


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    x: Axis
    y: Axis
    panels: Sequence[Panel]
    diagonal: bool = False
    landmarks: Mapping[str, float] = field(default_factory=dict)

    def points(self) -> Iterator[dict[str, Any]]:
        for panel in self.panels:
            for series in panel.series:
                for i, (x, y) in enumerate(zip(series.x, series.y, strict=True)):
                    low, high = series.band[i] if series.band else (None, None)
                    place = self.x.names[int(x)] if self.x.names else x
                    point = {"panel": panel.name, "series": series.name, "x": place, "y": y, "low": low, "high": high}
                    yield point | {"projected": bool(series.projection)}

    def records(self) -> list[dict[str, Any]]:
        """The points, under headings that a reader of a spreadsheet needs no chart for."""
        y = f"{self.y.label} (share from 0 to 1)" if self.y.share else self.y.label
        headings = ("panel", "series", self.x.label or "run", y, "95% interval, low", "95% interval, high", "projected")
        rows = [dict(zip(headings, point.values(), strict=True)) for point in self.points()]
        return rows or [{"panel": panel.title} for panel in self.panels]


def of_shares(label: str, x: Sequence[float], shares: Sequence[Share], style: int, kind: SeriesKind) -> Series:
    known = [(at, share) for at, share in zip(x, shares, strict=True) if share.total]
    band = [_interval(share) for _, share in known] if kind in ("steps", "line") else []
    label += not_tried(max((share.untried for share in shares), default=0))
    return Series(label, [at for at, _ in known], [share.count / share.total for _, share in known], style, kind, band)


def corners(radii: Sequence[float]) -> list[float]:
    """Where a curve over these radii steps down, thinned to what a figure can show, and a point just past the last."""
    steps = np.unique([radius for radius in radii if radius > 0])
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_CORNERS)).round().astype(int)]
    return [*steps.tolist(), *np.nextafter(steps[-1:], np.inf).tolist()]


def survival(label: str, radii: Sequence[float], tabled: Iterable[float], style: int, up_to: float = inf) -> Series:
    """The share of radii that are positive and at least x. It starts at 0, and passes through its table's radii."""
    positive = np.sort([radius for radius in radii if radius > 0])
    x = sorted({min(at, up_to) for at in (0.0, *tabled, *corners(radii))})
    counts = len(positive) - np.searchsorted(positive, x)
    return of_shares(label, x, [Share(count, len(radii)) for count in counts.tolist()], style, "steps")


def projected(label: str, x: Sequence[float], shares: Sequence[Projected], style: int, kind: SeriesKind) -> Series:
    """Its band is the doubt in the margins, and not that in the choice of queries."""
    band = [(each.low / each.total, each.high / each.total) for each in shares]
    return Series(label, x, [each.count / each.total for each in shares], style, kind, band, projection="projected")


def under_attack(label: str, trial: Trial, sizes: Sequence[float], unit: float = 1) -> Series:
    """`unit` is the axis's length for one step."""
    if len(trial.sample) < len(trial.attacks):
        label += f" ({len(trial.sample)} queries)"
    place = [pipeline.name for pipeline in trial.view.run.provenance.pipelines].index(trial.retriever.kind)
    x, shares = [steps * unit for steps in (0.0, *sizes)], [trial.left(steps) for steps in (0.0, *sizes)]
    return replace(of_shares(label, x, shares, ATTACKED + place, "attack"), of_plain=trial.retriever == PLAIN)


def with_text_only(view: View, k: int, series: list[Series]) -> list[Series]:
    share, drawn = view.text_only_recall(k), [each for each in series if each.x]
    if share is None or not drawn:
        return drawn
    ends = [0.0, max(x for each in drawn for x in each.x)]
    return [*drawn, replace(of_shares("text only", ends, [share, share], TEXT_ONLY, "level"), of_plain=True)]


def of_points(label: str, pairs: Iterable[tuple[float, float]], style: int) -> Series:
    listed = list(pairs)
    return Series(label, [x for x, _ in listed], [y for _, y in listed], style, "points")
