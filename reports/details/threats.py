"""A table for each threat that was tried, with every kind of attack, whether it won or not."""

from statistics import median

from reports.details.tables import Table
from reports.measures.attacks import Trial, Trials, certified_by, deployed
from reports.measures.numbers import DASH, ceiling, floor, in_steps
from reports.measures.views import View, step_size
from reports.records import AttackRecord
from reports.summary.scorecard import Cell
from reports.wording import GOALS, THREATS, capital, change_size, retriever_name, threat_words, top

_ACCESS = {"ranks": "seeing only the results", "transfer": "using another model"}
_NORMS = {"l2": "average change limited", "linf": "each pixel limited"}
_VARIANTS = {"png": "as PNG", "jpeg": "as JPEG"}


def tables(trials: Trials) -> dict[str, Table]:
    """By threat. The deployed retriever's rows come first."""
    view, found = trials.view, {}
    ran = trials.select(goal=None)
    ran.sort(key=lambda trial: (trial.retriever not in deployed(view), trial.retriever.kind, trial.k))
    for threat in dict.fromkeys([*THREATS, *(trial.threat for trial in ran)]):
        if own := [trial for trial in ran if trial.threat == threat]:
            by_strength = any(trial.norm == "none" for trial in own)
            found[threat] = _table_by_strength(view, threat, own) if by_strength else _table_by_size(threat, own)
    return found


def _row_name(trial: Trial, example: AttackRecord) -> str:
    variant = _VARIANTS.get(example.variant, example.variant) or _NORMS.get(trial.norm)
    if example.variant in trial.view.run.provenance.users_attacks:
        variant = f"{example.variant} (yours), {_NORMS[trial.norm]}"
    if trial.norm == "none":
        variant = example.description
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


def _table_by_strength(view: View, threat: str, trials: list[Trial]) -> Table:
    """For changes that nobody searched for: one row for each retriever and change, with a column for each K."""
    rows: dict[str, dict[str, str]] = {}
    for trial in trials:
        for example, own in trial.variants():
            name = _row_name(trial, example)
            row = rows.setdefault(name, {"Retriever and change": name} | {f"Right in {top(k)}": "" for k in view.ks})
            row[f"Right in {top(trial.k)}"] = str(Cell.under(own, 0))
            row["Size of the change"], row["Certified below"] = _sizes_beside_certificate(own)
    caption = (
        "Queries that stay right, out of those drawn at random. Sizes are medians over those queries, on average over "
        "the model's input; the certified one is at the largest K. A change beyond it is harmless only by luck."
    )
    return Table.of(f"threat-{threat}", threat_words(threat).title, caption, list(rows.values()), names=1)


def _sizes_beside_certificate(trial: Trial) -> list[str]:
    view, smoothing = trial.view, trial.retriever.smoothing
    step = step_size(view.run, smoothed=smoothing is not None)
    changes = [attack.change_radius / step for attack in trial.records() if attack.change_radius is not None]
    certified = "nothing"
    methods = [each for each in view.methods if smoothing and certified_by(view, each, smoothing) == trial.retriever]
    if smoothing and methods and trial.sample and not view.run.discredited:
        radii = view.radii(smoothing, trial.k, view.method if view.method in methods else methods[0])
        certified = in_steps(floor(median(radii[i] for i in trial.sample) / step))
    return [in_steps(ceiling(median(changes))) if changes else DASH, certified]
