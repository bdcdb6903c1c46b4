"""Everything that a report says about one view of a run. Each section is made when it is first asked for."""

import io
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rich import box, console, table, text

from reports.details import queries, tables, threats
from reports.details.tables import Table
from reports.figures import Chart, of_run
from reports.measures.attacks import Trials
from reports.measures.views import View, views
from reports.records import Run
from reports.summary.advice import Advice, advise
from reports.summary.cautions import alarms, of_users_bounds
from reports.summary.scorecard import Scorecard
from reports.summary.verdict import Verdict, verdict

_WIDEST = 100  # characters


@dataclass(frozen=True)
class Part:
    view: View

    @cached_property
    def card(self) -> Scorecard:
        return Scorecard(Trials(self.view))

    @cached_property
    def verdict(self) -> Verdict:
        return verdict(self.card)

    @cached_property
    def advice(self) -> Advice:
        return advise(self.card)

    @cached_property
    def threats(self) -> dict[str, Table]:
        return threats.tables(self.card.trials)

    @cached_property
    def sheets(self) -> list[queries.Sheet]:
        return queries.sheets(self.card)

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {"scorecard": tables.scorecard(self.card)} | tables.tables(self.card.trials)

    @cached_property
    def charts(self) -> dict[str, Chart]:
        return of_run.charts(self.card.trials)


def parts(run: Run) -> list[Part]:
    return [Part(view) for view in views(run)]


def lines(run: Run) -> Iterator[str]:
    """The first screen, for a terminal."""
    yield f"{run.name}: {run.provenance.retriever}"
    yield from alarms(run)
    own = parts(run)
    for part in own:
        yield part.verdict.question if len(own) == 1 else f"{part.view.measured}: {part.verdict.question}"
        yield f"  {part.verdict.headline}"
        yield f"  {part.verdict.detail}"
        yield from _in_columns(part.card)
        yield from filter(None, (part.card.certificates_attacked, part.card.other_losses))
        yield f"What next? {part.advice.text}"
        yield from (f"  - {reason}" for reason in part.advice.reasons)
        yield from (f"    {command}" for command in part.advice.commands)
    yield from of_users_bounds(run)


def _in_columns(card: Scorecard) -> list[str]:
    headings = ["Retriever", "No\nattacker"]
    for size in card.sizes:  # its name runs over both of its columns
        steps, _, l2 = card.size_name(size).partition(" (")
        headings += [f"{steps}\nattacked", f"{l2.strip(')').replace(' = ', ' ')}\ncertified"]
    drawn = table.Table(*headings, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for row in tables.scorecard(card).rows:
        drawn.add_row(*map(text.Text, row))
    file = io.StringIO()
    console.Console(
        file=file, width=min(_WIDEST, shutil.get_terminal_size((_WIDEST, 24)).columns), color_system=None
    ).print(drawn)
    return ["", *(line.rstrip() for line in file.getvalue().splitlines()), ""]
