"""Everything that a report says about one view of a run. Each section is made when it is first asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from reports.details import queries, tables, threats
from reports.details.queries import WinEvidence
from reports.details.tables import Table
from reports.figures import Chart, of_run
from reports.measures.attacks import Trials
from reports.measures.views import View, views
from reports.records import Run
from reports.summary import advice, scorecard
from reports.summary.cautions import alarms
from reports.summary.scorecard import Focus, Verdict, verdict


@dataclass(frozen=True)
class Part:
    view: View

    @cached_property
    def focus(self) -> Focus:
        return Focus(Trials(self.view))

    @cached_property
    def verdict(self) -> Verdict:
        return verdict(self.focus)

    @cached_property
    def answers(self) -> list[advice.Answer]:
        return advice.answers(self.focus)

    @cached_property
    def example(self) -> WinEvidence | None:
        return advice.example(self.focus)

    @cached_property
    def threats(self) -> list[threats.ThreatSection]:
        return threats.sections(self.focus.trials)

    @cached_property
    def sheets(self) -> list[queries.Sheet]:
        return queries.sheets(self.focus)

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {"same-size": scorecard.table(self.focus)} | tables.tables(self.view, self.focus.trials)

    @cached_property
    def charts(self) -> dict[str, Chart]:
        first = scorecard.chart(self.focus)
        return of_run.charts(self.focus.trials) | ({first.name: first} if first.panels else {})


def parts(run: Run) -> list[Part]:
    return [Part(view) for view in views(run)]


def lines(run: Run) -> Iterator[str]:
    yield f"{run.name}: {run.provenance.retriever}"
    yield from alarms(run)
    own = parts(run)
    for part in own:
        yield part.verdict.question if len(own) == 1 else f"{part.view.measured}: {part.verdict.question}"
        yield f"  {part.verdict.headline}"
        yield f"  {part.verdict.detail}"
        for answer in part.answers:
            yield f"{answer.question} {answer.text}"
            yield from (f"    {command}" for command in answer.commands)
