"""Draws charts. Margins are fixed in inches, since having matplotlib find them takes longer than the drawing."""

import io
import textwrap
from collections.abc import Sequence
from math import ceil
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from PIL import Image, ImageDraw, ImageFont, ImageOps

from reports.figures import Axis, Chart, Panel, Series

# Okabe and Ito's colours, which stay apart for colour-blind readers, less their second blue; two of Tol's; and a grey.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#882255", "#D55E00", "#000000", "#999933", "#777777")
MARKERS = "os^Dv<>PX"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # labels hold users' names
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "cig-audit",
}
_WIDTH, _LEFT, _RIGHT, _TOP, _PLOT, _BELOW, _LEGEND_ROW = 4.6, 0.7, 0.2, 0.35, 2.3, 0.55, 0.17
_PICTURE = 1.7
_LONG_LABEL = 32  # characters; the legend then has one column
_MOST_VECTOR_POINTS = 500
_MOST_WIDENING = 5  # points
_BANDS_OPACITY = 0.22  # shared among a panel's bands, so that they hide no line
_MOST_NAMES, _NAME_LETTERS = 8, 48  # on an axis, and in all
_SIDE, _GAP, _LABEL, _COLUMNS = 160, 12, 38, 6


def figure(chart: Chart, panels: Sequence[Panel] | None = None) -> Figure:
    panels = chart.panels if panels is None else panels
    with matplotlib.rc_context(_STYLE):
        return _pictures(panels) if panels[0].picture else _plots(chart, panels)


def encoded(drawn: Figure, form: str, outlines: bool = True) -> bytes:
    """`form` is pdf, svg or png. No date is written, so the same results give the same file.

    An SVG whose letters are not `outlines` is smaller and quicker to make, but takes its font from the viewer."""
    file = io.BytesIO()
    metadata: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
    with matplotlib.rc_context(_STYLE | {"svg.fonttype": "path" if outlines else "none"}):
        drawn.savefig(file, format=form, dpi=200, metadata=metadata[form])
    return file.getvalue()


def _pictures(panels: Sequence[Panel]) -> Figure:
    drawn = Figure(figsize=(_PICTURE * len(panels), _PICTURE + 0.2), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = drawn.add_subplot(1, len(panels), number)
        axes.set_title(panel.title, fontsize=9, fontweight="bold", loc="left")
        axes.imshow(Image.open(io.BytesIO(panel.picture or b"")), interpolation="nearest")
        axes.set_axis_off()
    return drawn


def _plots(chart: Chart, panels: Sequence[Panel]) -> Figure:
    columns = min(len(panels), 3 if len(panels) % 3 == 0 else 2)
    legend_rows = max(ceil(len(panel.series) / _legend_columns(panel)) for panel in panels)
    height = _TOP + _PLOT + _BELOW + _LEGEND_ROW * legend_rows + 0.1
    whole_width, whole_height = _WIDTH * columns, height * ceil(len(panels) / columns)
    drawn = Figure(figsize=(whole_width, whole_height))
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        left, top = (column * _WIDTH + _LEFT) / whole_width, 1 - (row * height + _TOP) / whole_height
        plot_width, plot_height = (_WIDTH - _LEFT - _RIGHT) / whole_width, _PLOT / whole_height
        _draw(drawn.add_axes((left, top - plot_height, plot_width, plot_height)), chart, panel)
    return drawn


def _legend_columns(panel: Panel) -> int:
    return 1 if max(len(series.label) for series in panel.series) > _LONG_LABEL else 2


def _draw(axes: Axes, chart: Chart, panel: Panel) -> None:
    axes.set_title(textwrap.fill(panel.title, 50), fontsize=9, fontweight="bold", loc="left", y=1)
    for number, series in enumerate(panel.series):
        alike = sum(other.kind == series.kind for other in panel.series)
        above = sum(other.kind == series.kind for other in panel.series[number + 1 :])
        _plot(axes, series, above * min(1, _MOST_WIDENING / alike), _BANDS_OPACITY / (1 + alike))
    axes.set_xlabel(chart.x.label)
    axes.set_ylabel(chart.y.label)
    axes.xaxis.set_label_coords(0.5, -0.12)
    axes.yaxis.set_label_coords(-0.14, 0.5)
    axes.grid(color="#e6e6e6", linewidth=0.6)
    axes.set_axisbelow(True)
    _scale(axes, "x", chart.x, max([axes.dataLim.xmax, *chart.landmarks.values()]))
    _scale(axes, "y", chart.y, axes.dataLim.ymax)
    if chart.diagonal:
        both = (min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim()))
        axes.plot(both, both, color="#777777", linewidth=0.8, zorder=1)
        axes.set(xlim=both, ylim=both)
        if both[0] < 0 < both[1]:
            axes.axhline(0, color="#777777", linewidth=0.8)
    for name, x in chart.landmarks.items():
        axes.axvline(x, color="#777777", linewidth=0.8, linestyle=":")
        place = axes.get_xaxis_transform()
        axes.text(x, 0.04, name, transform=place, rotation=90, ha="right", va="bottom", fontsize=7.5, color="#444444")
    below = (0.45, -(_BELOW - 0.08) / _PLOT)
    axes.legend(loc="upper center", bbox_to_anchor=below, ncols=_legend_columns(panel), frameon=False, fontsize=7.5)


def _scale(axes: Axes, name: str, axis: Axis, largest: float) -> None:
    drawn = axes.xaxis if name == "x" else axes.yaxis
    set_scale, set_limits = (axes.set_xscale, axes.set_xlim) if name == "x" else (axes.set_yscale, axes.set_ylim)
    if axis.log:
        set_scale("log")
        low, high = drawn.get_view_interval()
        drawn.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 150 * low else (1,)))
    elif axis.linear_below:
        set_scale("symlog", linthresh=axis.linear_below, linscale=0.3 if axis.ticks else 0.5)
        subs = (1, 2, 5) if largest < 40 * axis.linear_below else (1,)
        decades = [axis.linear_below * 10**power for power in range(10)]
        drawn.set_major_locator(FixedLocator([0, *(decade * sub for decade in decades for sub in subs)]))
        set_limits(-0.1 * axis.linear_below, (1.1 if axis.ticks else 1.3) * max(largest, axis.linear_below))
    else:
        drawn.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10] if axis.share else [1, 2, 5, 10]))
    drawn.set_minor_locator(NullLocator())
    drawn.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    if axis.ticks:
        drawn.set_ticks([0, *axis.ticks], ["0", *(f"{tick:.3g}" for tick in axis.ticks)])
    if axis.names:
        places = range(len(axis.names) - 1, -1, -ceil(len(axis.names) / _MOST_NAMES))  # the newest is always named
        drawn.set_ticks(places, [axis.names[i][: max(7, _NAME_LETTERS // len(places))] for i in places], fontsize=7)
    if axis.share:
        set_limits(-0.02, 1.02)
        drawn.set_major_formatter(PercentFormatter(1))


def _plot(axes: Axes, series: Series, widening: float, band_opacity: float) -> None:
    """Each line is wider than those drawn over it, so that none is hidden where they coincide."""
    colour, marker = COLOURS[series.style % len(COLOURS)], MARKERS[series.style % len(MARKERS)]
    dashes = ("-", "-.", ":")[series.style // len(COLOURS) % 3]
    looks: dict[str, dict[str, Any]] = {
        # A share at radius r counts the radii of r and more, so each value holds up to its own x.
        "steps": {"drawstyle": "steps-pre", "linestyle": dashes, "linewidth": 1.3 + 1.15 * widening},
        "line": {"marker": marker, "linestyle": dashes, "linewidth": 1.2 + 0.5 * widening},
        "dashed": {"marker": marker, "linestyle": "--", "linewidth": 1.1},
        "level": {"linestyle": ":", "linewidth": 1.5 + widening},
        "points": {"marker": marker, "linestyle": "", "rasterized": len(series.x) > _MOST_VECTOR_POINTS},
    }
    size = 3.5 + 1.5 * widening
    axes.plot(series.x, series.y, label=series.label, color=colour, markersize=size, **looks[series.kind])
    if series.band:
        step: Any = "pre" if series.kind == "steps" else None
        low, high = zip(*series.band, strict=True)
        axes.fill_between(series.x, low, high, step=step, color=colour, alpha=band_opacity, linewidth=0)


def contact_sheet(title: str, rows: Sequence[Sequence[tuple[str, Image.Image | None]]]) -> bytes:
    """A PNG. Each of `rows` starts a new line of labelled pictures."""
    from matplotlib.font_manager import findfont

    font = ImageFont.truetype(findfont("DejaVu Sans"), 12)
    lines = [row[start : start + _COLUMNS] for row in rows for start in range(0, len(row), _COLUMNS)]
    width = max(3, *map(len, lines)) * (_SIDE + _GAP) + _GAP
    sheet = Image.new("RGB", (width, _LABEL + len(lines) * (_SIDE + _LABEL + _GAP)), "white")
    draw = ImageDraw.Draw(sheet)

    def write(text: str, x: int, y: int, room: int) -> None:
        text = " ".join(text.split())
        if (length := font.getlength(text)) > room:
            text = text[: ceil(len(text) * room / length) - 3] + "…"
        draw.text((x, y), text, "black", font)

    write(title, _GAP, _GAP, width - 2 * _GAP)
    for i, line in enumerate(lines):
        for j, (label, picture) in enumerate(line):
            x, y = _GAP + j * (_SIDE + _GAP), _LABEL + i * (_SIDE + _LABEL + _GAP)
            if picture is not None:
                resample = Image.Resampling.NEAREST if max(picture.size) < _SIDE else Image.Resampling.LANCZOS
                sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), resample, color="white"), (x, y))
            for number, part in enumerate(label.split("\n", 1)):
                write(part, x, y + _SIDE + 3 + 16 * number, _SIDE)
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()
