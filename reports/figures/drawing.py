"""Draws charts. Margins are fixed in inches, since having matplotlib find them takes longer than the drawing."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from PIL import Image, ImageOps

from reports.figures import Axis, Chart, Panel, Series
from reports.measures.numbers import ceiling

# Okabe and Ito's colours, which stay apart for colour-blind readers, less their second blue; two of Tol's; and a grey.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#882255", "#D55E00", "#000000", "#999933", "#777777")
MARKERS = "os^Dv<>PX"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # labels hold users' names
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "cig-audit",
}
# Sizes in inches.
_ONE_COLUMN = 3.25  # of a paper
_TWO_COLUMNS = 6.75
_ON_A_PAGE = 4.1  # one panel of the HTML report
_LEFT, _RIGHT, _TOP, _BELOW = 0.66, 0.18, 0.25, 0.45  # around each plot
_PLOT_SHAPE = 0.68  # its height over its width
_LEGEND_ROW = 0.155
_LEGEND_KEY = 0.5  # the sample of a line, and the space around it
_LETTER = 0.057
_PICTURE = 1.7

_MOST_VECTOR_POINTS = 500
_BANDS_OPACITY = 0.3  # shared among a panel's bands, so that they hide no line
_MARKERS_ON_A_CURVE = 4
_MOST_NAMES = 14  # on an axis
_GREY = "#777777"
_COLUMNS, _SIDE, _LABEL_LETTERS = 5, 320, 26  # of a contact sheet


def figure(chart: Chart) -> Figure:
    """One column of a paper wide for one panel, and two columns for more, with one legend."""
    with matplotlib.rc_context(_STYLE):
        if chart.panels[0].picture:
            return _pictures(chart.panels)
        return _plots(chart, _ONE_COLUMN if len(chart.panels) == 1 else _TWO_COLUMNS)


def for_page(chart: Chart, panel: Panel) -> bytes:
    """An SVG. Each panel is an image of its own, so that panels wrap on a narrow screen."""
    with matplotlib.rc_context(_STYLE):
        svg = encoded(_plots(replace(chart, panels=[panel]), _ON_A_PAGE), "svg", outlines=False)
    return svg.replace(b"'DejaVu Sans'", b"'DejaVu Sans', Verdana")


def draw_on(axes: Axes, chart: Chart, panel: Panel) -> None:
    """Into a user's own figure, and in its fonts."""
    with matplotlib.rc_context({"text.parse_math": False}):
        if panel.picture:
            _show(axes, panel)
        else:
            _draw(axes, chart, panel)
            axes.legend(frameon=False, fontsize="x-small")


def encoded(drawn: Figure, form: str, outlines: bool = True) -> bytes:
    """`form` is pdf, svg or png. No date is written, so the same results give the same file.

    An SVG whose letters are not `outlines` is smaller and quicker to make, but takes its font from the viewer."""
    file = io.BytesIO()
    metadata: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
    with matplotlib.rc_context(_STYLE | {"svg.fonttype": "path" if outlines else "none"}):
        drawn.savefig(file, format=form, dpi=200, metadata=metadata[form])
    return file.getvalue()


def _pictures(panels: Sequence[Panel]) -> Figure:
    drawn = Figure(figsize=(min(_TWO_COLUMNS, _PICTURE * len(panels)), _PICTURE + 0.2), layout="constrained")
    for number, panel in enumerate(panels, 1):
        _show(drawn.add_subplot(1, len(panels), number), panel)
    return drawn


def _show(axes: Axes, panel: Panel) -> None:
    axes.set_title(panel.title, fontsize="medium", loc="left")
    axes.imshow(Image.open(io.BytesIO(panel.picture or b"")), interpolation="nearest")
    axes.set_axis_off()


def _plots(chart: Chart, width: float) -> Figure:
    panels = chart.panels
    columns = min(len(panels), 3 if len(panels) % 3 == 0 and not panels[-1].aspect else 2)
    names = list(dict.fromkeys(series.name for panel in panels for series in panel.series))
    labels = [textwrap.fill(name, int((width - _LEGEND_KEY) / _LETTER)) for name in names]
    legend_columns = min(4, max(1, int(width / (_LEGEND_KEY + _LETTER * max(map(len, names))))))
    legend_rows = ceil(sum(len(label.splitlines()) for label in labels) / legend_columns)

    plot_width = width / columns - _LEFT - _RIGHT
    plot_height = _PLOT_SHAPE * plot_width
    titles = [textwrap.fill(panel.name, int(plot_width / _LETTER)) for panel in panels]
    top = _TOP + _LEGEND_ROW * max(title.count("\n") for title in titles)
    row_height = top + plot_height + _BELOW + 0.55 * _LETTER * max(map(len, chart.x.names), default=0)
    height = row_height * ceil(len(panels) / columns) + _LEGEND_ROW * legend_rows + 0.1

    drawn = Figure(figsize=(width, height))
    lines: dict[str, Artist] = {}
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        left = column / columns + _LEFT / width
        bottom = 1 - (row * row_height + top + plot_height) / height
        axes = drawn.add_axes((left, bottom, plot_width / width, plot_height / height))
        _draw(axes, chart, replace(panel, title=titles[number], aspect=""))
        lines |= {str(line.get_label()): line for line in axes.lines}
    handles = [lines[name] for name in names]
    drawn.legend(handles, labels, loc="lower center", ncols=legend_columns, frameon=False, fontsize=7, borderpad=0)
    return drawn


def _draw(axes: Axes, chart: Chart, panel: Panel) -> None:
    axes.set_title(panel.name, fontsize="medium", loc="left", y=1)
    end = _end_of_radii(panel) if chart.x.of_radii else max(max(series.x) for series in panel.series)
    with_bands = sum(bool(series.band) for series in panel.series)
    for number, series in enumerate(panel.series):
        turn = (number + 0.5) / len(panel.series)
        marked = [end * (i + turn) / _MARKERS_ON_A_CURVE for i in range(_MARKERS_ON_A_CURVE)]
        _plot(axes, series, marked, _BANDS_OPACITY / (1 + with_bands))
    axes.set_xlabel(chart.x.label)
    axes.set_ylabel(panel.measure or chart.y.label)
    axes.grid(color="#e6e6e6", linewidth=0.6)
    axes.set_axisbelow(True)
    _scale(axes, "x", chart.x, end)
    _scale(axes, "y", chart.y, axes.dataLim.ymax)
    if panel.total:
        counts = [count for count in MaxNLocator(5, integer=True).tick_values(0, panel.total) if count <= panel.total]
        axes.set_yticks([count / panel.total for count in counts], [f"{count:,.0f}" for count in counts])
    if chart.diagonal:
        both = (min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim()))
        axes.plot(both, both, color=_GREY, linewidth=0.8, zorder=1)
        axes.set(xlim=both, ylim=both)
        if both[0] < 0 < both[1]:
            axes.axhline(0, color=_GREY, linewidth=0.8)
    for name, x in chart.landmarks.items():
        if x <= end:
            axes.axvline(x, color=_GREY, linewidth=0.6)
            place = axes.get_xaxis_transform()
            axes.text(x, 0.98, name, transform=place, rotation=90, ha="right", va="top", size="x-small", color=_GREY)


def _end_of_radii(panel: Panel) -> float:
    """The first budget of an attack that is beyond every radius. The larger ones would squeeze the curves."""
    curves = [series for series in panel.series if series.kind == "steps"]
    largest = max((x for each in curves for x, y in zip(each.x, each.y, strict=True) if y), default=0)
    budgets = [x for series in panel.series if series.kind == "attack" for x in series.x]
    if not largest:
        return max(x for series in panel.series for x in series.x) or 1
    return min((x for x in budgets if x > largest), default=max([1.1 * largest, *budgets]))


def _scale(axes: Axes, name: str, axis: Axis, largest: float) -> None:
    drawn = axes.xaxis if name == "x" else axes.yaxis
    set_scale, set_limits = (axes.set_xscale, axes.set_xlim) if name == "x" else (axes.set_yscale, axes.set_ylim)
    if axis.log:
        set_scale("log")
        low, high = drawn.get_view_interval()
        drawn.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=12))
    elif axis.ticks and (first := axis.ticks[0]):
        set_scale("symlog", linthresh=first, linscale=0.3)
        set_limits(-0.1 * first, 1.1 * max(largest, first))
    else:
        drawn.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10] if axis.share else [1, 2, 5, 10]))
    if axis.of_radii:
        set_limits(-0.02 * largest, 1.03 * largest)
    drawn.set_minor_locator(NullLocator())
    drawn.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    if axis.ticks:
        drawn.set_ticks([0, *axis.ticks], ["0", *(ceiling(float(f"{tick:.4g}")) for tick in axis.ticks)])
    if axis.names:
        places = range(len(axis.names) - 1, -1, -ceil(len(axis.names) / _MOST_NAMES))  # the newest is always named
        names = [axis.names[i] for i in places]
        drawn.set_ticks(places, names, size="small", rotation=35, ha="right", rotation_mode="anchor")
        set_limits(-0.8, len(axis.names) - 0.7)
    if axis.share:
        set_limits(-0.02, 1.02)
        drawn.set_major_formatter(PercentFormatter(1))


def _plot(axes: Axes, series: Series, marked: Sequence[float], band_opacity: float) -> None:
    """Markers are hollow, and each curve has them at places of its own, so that lines that coincide all show."""
    colour = COLOURS[series.style % len(COLOURS)]
    marker = MARKERS[(series.style + series.style // len(COLOURS)) % len(MARKERS)]
    stroke = "--" if series.projection else "-"
    x, y = np.array(series.x, dtype=float), np.array(series.y, dtype=float)
    if series.kind == "steps":  # a share at radius r counts the radii of r and more, so it holds up to its own x
        x = np.union1d(x, [at for at in marked if at < x[-1]])
        y = y[np.searchsorted(series.x, x)]
    looks: dict[str, dict[str, Any]] = {
        "steps": {"drawstyle": "steps-pre", "linestyle": stroke, "markevery": np.isin(x, marked)},
        "line": {"linestyle": stroke},
        "attack": {"linestyle": "-."},
        "level": {"linestyle": ":", "marker": ""},
        "points": {"linestyle": "", "rasterized": len(x) > _MOST_VECTOR_POINTS},
    }
    look: dict[str, Any] = {"marker": marker} | looks[series.kind]
    axes.plot(x, y, label=series.name, color=colour, linewidth=1.2, markersize=3.5, fillstyle="none", **look)
    if series.band:
        step: Any = "pre" if series.kind == "steps" else None
        low, high = zip(*series.band, strict=True)
        axes.fill_between(series.x, low, high, step=step, color=colour, alpha=band_opacity, linewidth=0)


def contact_sheet(title: str, rows: Sequence[Sequence[tuple[str, Image.Image | None]]]) -> bytes:
    """A PNG. Each of `rows` starts a new line of labelled pictures."""
    lines = [row[start : start + _COLUMNS] for row in rows for start in range(0, len(row), _COLUMNS)]
    with matplotlib.rc_context(_STYLE):
        drawn = Figure(figsize=(_PICTURE * _COLUMNS, (_PICTURE + _BELOW) * len(lines)), layout="constrained")
        drawn.suptitle(textwrap.fill(title, int(_PICTURE * _COLUMNS / _LETTER), max_lines=2), size="medium")
        for place, line in enumerate(lines):
            for number, (label, picture) in enumerate(line, 1 + place * _COLUMNS):
                axes = drawn.add_subplot(len(lines), _COLUMNS, number, xticks=[], yticks=[], frame_on=False)
                parts = (textwrap.fill(part, _LABEL_LETTERS, max_lines=3) for part in label.split("\n", 1))
                axes.set_xlabel("\n".join(parts), size="small")
                if picture is not None:
                    axes.imshow(ImageOps.contain(picture, (_SIDE, _SIDE)))
    return encoded(drawn, "png")
