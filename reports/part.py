"""What the page and the exports say about one view of a run, and the first screen for a terminal."""

import shutil
from collections.abc import Iterator

from rich import box, console, table, text

from reports.details import tables, threats
from reports.figures import of_run
from reports.measures.views import View, views
from reports.records import Run
from reports.summary.advice import advise
from reports.summary.cautions import alarms, of_users_bounds
from reports.summary.scorecard import Scorecard
from reports.summary.verdict import verdict

_WIDEST = 100  # characters


class Part:
    def __init__(self, view: View) -> None:
        self.view = view
        self.card = Scorecard(view)
        self.verdict = verdict(self.card)
        self.advice = advise(self.card)
        self.threats = threats.tables(view)
        self.tables = {"scorecard": tables.scorecard(self.card)} | tables.tables(view)
        self.charts = of_run.charts(view)


def parts(run: Run) -> list[Part]:
    return [Part(view) for view in views(run)]


def lines(run: Run) -> Iterator[str]:
    """The first screen, for a terminal."""
    yield f"{run.name}: {run.provenance.retriever}"
    yield from alarms(run)
    own = list(views(run))
    for view in own:
        card = Scorecard(view)  # and no Part, whose charts a terminal does not show
        said, advice = verdict(card), advise(card)
        yield said.question if len(own) == 1 else f"{view.measured}: {said.question}"
        yield f"  {said.headline}"
        yield f"  {said.detail}"
        yield from _in_columns(card)
        yield from filter(None, (card.certificates_attacked, card.other_losses))
        yield f"What next? {advice.text}"
        yield from (f"  - {reason}" for reason in advice.reasons)
        yield from (f"    {command}" for command in advice.commands)
    yield from of_users_bounds(run)


def _in_columns(card: Scorecard) -> list[str]:
    headings = ["Retriever", "No\nattacker"]
    for size in card.sizes:  # its name runs over both of its columns
        steps, _, l2 = card.size_name(size).partition(" (")
        headings += [f"{steps}\nattacked", f"{l2.strip(')').replace(' = ', ' ')}\ncertified"]
    drawn = table.Table(*headings, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for row in tables.scorecard(card).rows:
        drawn.add_row(*map(text.Text, row))
    screen = console.Console(width=min(_WIDEST, shutil.get_terminal_size((_WIDEST, 24)).columns))
    return ["", *("".join(segment.text for segment in line).rstrip() for line in screen.render_lines(drawn)), ""]
