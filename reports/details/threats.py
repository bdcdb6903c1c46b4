"""A table for each threat that was tried, with every kind of attack, whether it won or not."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from reports.details.tables import Table
from reports.measures.attacks import Trial, select_trials
from reports.measures.corruptions import Corruptions, Row
from reports.measures.numbers import DASH, ceiling, floor, in_steps
from reports.measures.views import View, step_size
from reports.records import AttackRecord
from reports.wording import GOALS, THREATS, capital, change_size, retriever_name, threat_words, top

_ACCESS = {"ranks": "seeing only the results", "transfer": "using another model"}
_NORMS = {"l2": "average change limited", "linf": "each pixel limited"}
_VARIANTS = {"png": "as PNG", "jpeg": "as JPEG"}


def tables(view: View) -> dict[str, Table]:
    """By threat. The deployed retriever's rows come first."""
    found = {}
    ran = select_trials(view, goal=None)
    ran.sort(key=lambda trial: (trial.retriever not in view.deployed, trial.retriever.kind, trial.k))
    for threat in dict.fromkeys([*THREATS, *(trial.threat for trial in ran)]):
        if own := [trial for trial in ran if trial.threat == threat]:
            found[threat] = _table_of_corruptions(threat, own) if own[0].norm == "none" else _table_by_size(threat, own)
    return found


def _row_name(trial: Trial, example: AttackRecord) -> str:
    variant = _VARIANTS.get(example.variant, example.variant) or _NORMS.get(trial.norm)
    if example.variant in trial.view.run.provenance.users_attacks:
        variant = f"{example.variant} (yours), {_NORMS[trial.norm]}"
    parts = (retriever_name(trial.view, trial.retriever), GOALS.get(trial.goal), variant, _ACCESS.get(example.access))
    return capital(", ".join(part for part in parts if part))


def _table_by_size(threat: str, trials: list[Trial]) -> Table:
    rows = [_row(example, own) for trial in trials for example, own in trial.variants() if own.ran]
    caption = (
        "K is how many results count. Broken is out of the randomly drawn queries that started out right, and there is "
        "a median only where over half of them broke. The smallest win counts the queries attacked for being weak too."
    )
    return Table.of(f"threat-{threat}", threat_words(threat).title, caption, rows, names=2)


def _row(example: AttackRecord, trial: Trial) -> dict[str, str]:
    won_at = [win.size for win in trial.wins()]  # a minimal search goes beyond the budgets until it wins
    sizes = (max([*trial.budgets, *won_at]), min(won_at, default=None), trial.median_size())
    largest, smallest, middle = (DASH if size is None else change_size(trial, size) for size in sizes)
    broken = trial.broken().in_words()
    if trial.goal == "hub":
        broken += f"; {trial.lost().in_words()} that it was not made for"
    requests = [attack.requests for attack in trial.records() if attack.requests]
    return {
        "Retriever": _row_name(trial, example),
        "K": str(trial.k),
        "Most tried": largest,
        "Broken": broken,
        "Unconfirmed": str(len(trial.doubted()) or ""),
        "Not tried": str(len(trial.untried()) or ""),
        "Smallest win": smallest,
        "Median win": middle,
        "Median requests": f"{median(requests):,.0f}" if requests else "",
    }


def _table_of_corruptions(threat: str, trials: list[Trial]) -> Table:
    """As for ImageNet-C: a row for each kind of change, and a column for each severity."""
    tables = [Corruptions(trial) for trial in trials]
    rows = [(each.trial, row) for each in tables for row in (each.clean, *each.kinds, each.mean, each.worst)]
    severities = sorted({severity for _, row in rows for severity in row.severities})
    cells = [
        {"Change": _change_name(trial, row)}
        | {f"Severity {i}": str(row.severities[i].share) if i in row.severities else "" for i in severities}
        | {"Mean": str(row.recall.share), "Queries": f"{row.recall.share.total:,}"}
        | {"From clean (95% interval)": row.recall.change.in_points() if row.recall.change else ""}
        | {"Size": _certified_size(trial) if row.name == "clean" else _sizes(trial, row)}
        for trial, row in rows
    ]
    caption = (
        "The share of the randomly drawn queries that keep their result. In the mean, each kind of change counts once. "
        "In the worst case, which a gate judges, a query must keep its result under every change. Sizes are medians, "
        "on average over the model's input; a change beyond the certified size is harmless only by luck."
    )
    table = Table.of(f"threat-{threat}", threat_words(threat).title, caption, cells, names=1)
    return replace(table, numbers=[record for trial, row in rows for record in _numbers(trial, row)])


def _change_name(trial: Trial, row: Row) -> str:
    if row.name == "clean":
        return capital(f"{retriever_name(trial.view, trial.retriever)}, {top(trial.k)}: clean")
    described = next((record for level in row.records for record in level if record.description), None)
    if described is None:
        return capital(row.name)
    strengths = " / ".join(f"{level[0].strength or 0:g}" for level in row.records)
    return capital(described.description.replace(f"{described.strength or 0:g}", strengths, 1))


def _numbers(trial: Trial, row: Row) -> Iterator[dict[str, object]]:
    """One record for each severity, and one with none for the row's mean."""
    for severity, recall in (*row.severities.items(), (None, row.recall)):
        change = recall.change
        yield {
            "retriever": retriever_name(trial.view, trial.retriever),
            "k": trial.k,
            "kind": row.name,
            "severity": severity,
            "strength": row.records[severity - 1][0].strength if severity and row.records else None,
            "tried": recall.share.total,
            "share": recall.share.value,
            "change": change and change.mean,
            "change_low": change and change.low,
            "change_high": change and change.high,
        }


def _sizes(trial: Trial, row: Row) -> str:
    step = step_size(trial.view.run, smoothed=trial.retriever.smoothing is not None)
    radii = [[record.change_radius for record in level if record.change_radius is not None] for level in row.records]
    return in_steps(" / ".join(ceiling(median(own) / step) for own in radii)) if radii and all(radii) else ""


def _certified_size(trial: Trial) -> str:
    view, smoothing = trial.view, trial.retriever.smoothing
    methods = [each for each in view.methods if smoothing and view.certified_by(each, smoothing) == trial.retriever]
    if smoothing is None or not methods or view.run.discredited:
        return ""
    radii = view.radii(smoothing, trial.k, view.method if view.method in methods else methods[0])
    return f"certified: {in_steps(floor(median(radii) / step_size(view.run)))}" if radii else ""
