"""The commands, from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from cig_audit.gate.checks import judge
from cig_audit.gate.rules import Rule
from cig_audit.settings.plans import run_plan
from cig_audit.settings.reading import given, validated
from cig_audit.settings.run import VERIFY_KEYS
from cig_audit.store import read_run, withdraw
from cig_audit.store.outputs import METRICS, read_runs, results_of
from cig_core.errors import InputError, RunError
from cig_core.objects import objects_named
from reports.measures.views import views

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from reports.figures import Chart
    from reports.figures.overlays import Overlay

Folder = str | os.PathLike[str]
Runs = Folder | Sequence[Folder]
Methods = str | Sequence[str] | None
Keys = dict[str, Any]


def run(settings: Folder | Mapping[str, Any] | None = None, **keys: Any) -> Path:
    """As `cig-audit run`. `settings` is an audit.toml or a dict of its keys, and further keys win over it:

        cig_audit.run("audit.toml", k=[1, 10], attack="none", out="runs/first")

    `retriever` may be an object or a factory, `gallery` a dict of pictures, and `queries` a list of dicts. `bound` and
    `attack_with` take functions.

    Returns the run's folder. Raises ValueError for bad input, and RuntimeError for an incomplete or contradicted run.
    """
    from cig_audit.plans import carry_out

    with _given(settings, keys) as (file, flags, table):
        plan = run_plan(file, flags, table)
        runs = carry_out(plan)
    for each in runs:
        if each.contradictions or not each.complete:
            problem = "an attack contradicts a certificate" if each.contradictions else "it is incomplete"
            raise RunError(f"{each.folder}: {problem}; see its report")
    return cast(Path, plan.folder)  # only a dry run may have none


def evaluate(settings: Folder | Mapping[str, Any] | None = None, **keys: Any) -> dict[str, Any]:
    """As `cig-audit evaluate`, with settings as for `run`. Returns what --json prints."""
    from cig_audit import evaluation

    with _given(settings, keys) as (file, flags, table):
        if out := flags.pop("out", table.get("out")):
            withdraw(Path(out, METRICS))
        return evaluation.evaluate(evaluation.evaluation_settings(file, flags, table), out and Path(out)).as_json()


def verify(run: Folder, *, query: str | Sequence[str] = (), count: int = 3, **inputs: Any) -> list[str]:
    """As `cig-audit verify`. `inputs` gives the run's objects and code again, and the paths of files that have moved.

    Returns what was checked, line by line. Raises RuntimeError unless the certificates are confirmed.
    """
    from cig_audit.gate.verify import verify as recompute

    if count < 1 or inputs.keys() - VERIFY_KEYS:
        raise InputError(f"verify takes query, a count of 1 or more, and these inputs: {', '.join(VERIFY_KEYS)}")
    with objects_named(inputs) as named:
        verdict = recompute(Path(run), [query] if isinstance(query, str) else query, count, named)
    if not verdict.passed:
        raise RunError("\n".join(verdict.lines()))
    return list(verdict.lines())


@contextmanager
def _given(settings: Folder | Mapping[str, Any] | None, keys: Keys) -> Iterator[tuple[Path | None, Keys, Keys]]:
    """The settings' file, the keywords, and the dict that stands in for a file. Objects have names until the end."""
    file = None if settings is None or isinstance(settings, Mapping) else Path(settings)
    table = {key.replace("-", "_"): value for key, value in settings.items()} if isinstance(settings, Mapping) else {}
    with objects_named(table | given(keys)) as named:
        yield file, {key: named[key] for key in given(keys)}, {key: named[key] for key in table}


def results(run: Folder) -> dict[str, Any]:
    """A run as plain records: what its results.json holds."""
    return results_of(read_run(Path(run)))


def figure(
    runs: Runs,
    name: str,
    *,
    scope: str = "gallery",
    method: Methods = None,
    overlay: "Overlay | None" = None,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """One of a report's figures, of all the run's methods or of those that are named.

    Several runs share a panel for each K, by default each with its leading method. With overlay="offsets", all offsets
    share one for each K and σ. To draw into a figure of your own, give `ax`: one for each panel, or one for them all.
    """
    import numpy as np

    from reports.figures import drawing, overlays

    chart = _chart(runs, name, scope, method, overlay)
    if ax is None:
        return drawing.figure(chart)
    places = np.asarray(ax, dtype=object).ravel()
    panels = [overlays.in_one_panel(chart)] if len(places) == 1 and chart.panels[0].series else chart.panels
    if len(places) != len(panels):
        names = "; ".join(panel.name for panel in panels)
        raise InputError(f'"{name}" has {len(panels)} panels ({names}), and ax has room for {len(places)}')
    for axes, panel in zip(places, panels, strict=True):
        drawing.draw_on(axes, chart, panel)
    return cast("Figure", places[0].get_figure(root=True))


def figure_data(
    runs: Runs, name: str, *, scope: str = "gallery", method: Methods = None, overlay: "Overlay | None" = None
) -> list[dict[str, Any]]:
    """That figure's points, each with the keys panel, series, x, y, low, high and projected."""
    return list(_chart(runs, name, scope, method, overlay).points())


def _chart(runs: Runs, name: str, scope: str, method: Methods, overlay: "Overlay | None") -> "Chart":
    from reports.figures import overlays

    if overlay not in (None, *get_args(overlays.Overlay)):
        raise InputError(f'overlay is "runs" or "offsets", not "{overlay}"')
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    stored = read_runs([Path(folder) for folder in folders])
    found = [view for run in stored for view in views(run) if view.scope == scope]
    if not found:
        raise InputError(f'there are no results for the scope "{scope}"')
    methods: Sequence[str | None] = [method] if isinstance(method, str) else method or [None]
    of_each = []
    for each in methods:
        for view in found:
            if each and each not in view.methods:
                raise InputError(f'{view.run.name} has no method "{each}"; it has {", ".join(view.methods) or "none"}')
        charts = overlays.charts([replace(view, chosen_method=each) for view in found], overlay)
        if name not in charts:
            raise InputError(f'there is no figure "{name}" here; choose from {", ".join(charts)}')
        of_each.append(charts[name])
    return overlays.combined(of_each, restyle=len(methods) > 1 and (overlay is not None or len(folders) > 1))


def assert_gate(run: Folder, **rule: Any) -> None:
    """Raises AssertionError unless the run passes. The keywords are the flags of `cig-audit gate`:

    cig_audit.assert_gate("runs/nightly", k=5, steps=1, min_certified_recall=0.8)
    """
    __tracebackhide__ = True
    verdict = judge(read_run(Path(run)), [validated(Rule, rule)])
    if not verdict.passed:
        raise AssertionError("\n".join(verdict.lines()))
