"""Charts as plain data. The same data becomes the picture and its CSV."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SeriesKind = Literal["steps", "line", "dashed", "level", "points"]


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: int  # an index into the colours and markers
    kind: SeriesKind
    band: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class Panel:
    title: str
    series: Sequence[Series] = ()
    picture: bytes | None = None


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    x_label: str
    y_label: str
    panels: Sequence[Panel]
    log: str = ""  # the axes that are logarithmic: "x", "y" or "xy"
    linear_below: float | None = None  # x is logarithmic only above this, so that it can start at 0
    shares: bool = False  # y is a share from 0 to 1
    diagonal: bool = False
    landmarks: Mapping[str, float] = field(default_factory=dict)

    def records(self) -> Iterator[dict[str, Any]]:
        for panel in self.panels:
            for series in panel.series:
                for i, (x, y) in enumerate(zip(series.x, series.y, strict=True)):
                    low, high = series.band[i] if series.band else (None, None)
                    yield {"panel": panel.title, "series": series.label, "x": x, "y": y, "low": low, "high": high}
