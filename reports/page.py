"""The HTML report: one file, with nothing to fetch."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reports import records
from reports.charts import Chart, Panel, encoded
from reports.numbers import DASH, ceiling, floor
from reports.records import AttackRecord, QueryRecord, RankingRecord, Run
from reports.sections import cautions, figures, tables, verdict
from reports.statistics.views import SmoothingKey, View, views

_WORST_CASES = 3
_ILLUSTRATED_ROWS = 600  # later rows show the reference and target, but not the results
_STATUS_ORDER = ("contradicted", "failed", "miss", "abstain", "certified")


@dataclass(frozen=True)
class Cell:
    text: str
    value: float = -1.0  # to sort by


@dataclass(frozen=True)
class QueryRow:
    query: QueryRecord
    setting: str
    k: int
    status: str
    conditional: bool
    ranking: RankingRecord | None
    cells: list[Cell]


def render(runs: Sequence[Run]) -> str:
    environment = Environment(
        loader=PackageLoader("reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "svg": _svg,
        "records": records,
        "ceiling": ceiling,
        "data_url": _data_url,
        "verdict": verdict,
        "cautions": cautions,
    }
    everything = [view for run in runs for view in views(run)]
    compared = len(runs) > 1 and bool(everything)
    return environment.get_template("report.html").render(
        runs=[_run_parts(run, [view for view in everything if view.run is run]) for run in runs],
        comparison_table=tables.comparison(everything) if compared else None,
        comparison_chart=figures.comparison(everything) if compared else None,
        illustrated_rows=_ILLUSTRATED_ROWS,
        limits=list(dict.fromkeys(limit for run in runs for limit in verdict.limits(run))),
    )


def _run_parts(run: Run, own: list[View]) -> dict[str, Any]:
    sections = [
        {
            "view": view,
            "tables": tables.tables(view),
            "charts": figures.charts(view),
            "worst": list(_worst_cases(view)),
            "columns": _columns(view),
            "rows": sorted(_query_rows(view), key=lambda row: (_STATUS_ORDER.index(row.status), row.cells[2].value)),
        }
        for view in own
    ]
    return {"run": run, "sections": sections, "picture": cache(partial(_picture, run))}


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _picture(run: Run, name: str) -> str | None:
    return _data_url("webp", data) if (data := run.blob(name)) else None


def _svg(chart: Chart, panel: Panel) -> str:
    """Each panel is an image of its own, so that panels wrap on a narrow screen."""
    return _data_url("svg+xml", encoded(chart.figure([panel]), "svg"))


def _columns(view: View) -> list[str]:
    radii = [f"{method} radius" for method in view.methods]
    return ["Plain rank", "Smoothed rank", *radii, "Smoothed broken at", "Plain broken at"]


def _query_rows(view: View) -> Iterator[QueryRow]:
    plain = view.rankings(None)
    for smoothing in view.smoothings:
        smoothed = view.rankings(smoothing)
        for k in view.ks:
            certificates = {method: view.certificates(smoothing, k, method) for method in view.methods}
            attacks, plain_attacks = view.attacks(smoothing, k), view.attacks(None, k)
            for i, result in enumerate(view.results):
                own, attack = (
                    view.certificates(smoothing, k, view.method)[i]
                    if not view.methods
                    else certificates[view.method][i],
                    attacks[i],
                )
                status = "contradicted" if attack and attack.contradicts else own.status if own else "failed"
                cells = [_rank(plain[i]), _rank(smoothed[i])]
                cells += [
                    _radius(row.radius, view) if (row := rows[i]) else Cell(DASH) for rows in certificates.values()
                ]
                cells += [_breaking(attack), _breaking(plain_attacks[i])]
                yield QueryRow(
                    result.query, view.label(smoothing), k, status, view.conditional(smoothing), smoothed[i], cells
                )


def _rank(ranking: RankingRecord | None) -> Cell:
    if ranking is None:
        return Cell(DASH)
    return Cell("not listed", 1e9) if ranking.rank is None else Cell(str(ranking.rank), ranking.rank)


def _radius(radius: float, view: View) -> Cell:
    if view.stop_radius and radius:
        return Cell(f"at least {floor(shown := min(radius, view.stop_radius))}", shown)
    return Cell(floor(radius), radius)


def _breaking(attack: AttackRecord | None) -> Cell:
    if attack is None:
        return Cell(DASH)
    if attack.breaking_radius is not None:
        return Cell(ceiling(attack.breaking_radius), attack.breaking_radius)
    if attack.outcome == "held":
        return Cell(f"held to {floor(attack.largest_budget)}", 1e9)
    return Cell(attack.outcome.replace("-", " "))


def _worst_cases(view: View) -> Iterator[dict[str, Any]]:
    """The smallest winning changes, on the plain retriever and under each smoothing."""
    k = max(view.ks)
    settings: list[SmoothingKey | None] = [None, *view.smoothings]
    for smoothing in settings:
        found = zip(view.results, view.rankings(smoothing), view.attacks(smoothing, k), strict=True)
        wins = [(a.breaking_radius, r.query, before, a) for r, before, a in found if a and a.picture and before]
        for _, query, before, attack in sorted(wins, key=lambda win: win[0] or 0)[
            : _WORST_CASES if smoothing is None else 1
        ]:
            label = f"smoothed, {view.label(smoothing)}" if smoothing else view.label(None)
            yield {"query": query, "before": before, "attack": attack, "label": label}
