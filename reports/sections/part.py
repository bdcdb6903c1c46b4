"""Everything that a report says about one view of a run. Each section is made when it is first asked for."""

from dataclasses import dataclass
from functools import cached_property

from reports.records import Run
from reports.sections.charts import Chart
from reports.sections.figures import charts
from reports.sections.findings import Finding, findings
from reports.sections.queries import Sheet, sheets
from reports.sections.same_size import SameSize
from reports.sections.summary import Summary, summary
from reports.sections.tables import Table, tables
from reports.statistics.attacks import Trials
from reports.statistics.views import View, views


@dataclass(frozen=True)
class Part:
    view: View

    @cached_property
    def trials(self) -> Trials:
        return Trials(self.view)

    @cached_property
    def summary(self) -> Summary:
        return summary(self.view, self.trials)

    @cached_property
    def same_size(self) -> SameSize:
        return SameSize(self.view, self.trials)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings(self.view, self.trials)

    @cached_property
    def sheets(self) -> list[Sheet]:
        return list(sheets(self.view, self.trials))

    @cached_property
    def tables(self) -> dict[str, Table]:
        return tables(self.view, self.trials)

    @cached_property
    def charts(self) -> dict[str, Chart]:
        return charts(self.trials)


def parts(run: Run) -> list[Part]:
    return [Part(view) for view in views(run)]
