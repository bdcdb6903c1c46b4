"""A gate's verdict, and its forms for CI: text, JUnit XML, Markdown and JSON."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from reports.details.tables import Table
from reports.export import as_markdown, markdown_text
from reports.measures.numbers import Share, listed

UNATTACKABLE = "the retriever could not be attacked"  # a check that explains others, and so comes first
Note = str  # what a reader should know, though it decides nothing


@dataclass(frozen=True)
class ShareChange:
    """One share in a baseline and in the run."""

    measure: str
    before: Share
    after: Share
    settings: tuple[str, ...] = ()  # how the two runs differ, in sentences
    added: tuple[str, ...] = ()  # to the gallery
    removed: tuple[str, ...] = ()

    def in_words(self) -> str:
        before, after = (f"{share.in_words()} ({share})" for share in (self.before, self.after))
        if self.after.count == self.before.count:
            return f"{self.measure} stayed at {after}."
        verb = "rose" if self.after.count > self.before.count else "fell"
        return f"{self.measure} {verb} from {before} to {after}."


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    value: float | None = None
    threshold: float | None = None
    queries: tuple[str, ...] = ()  # those that got worse
    voids_run: bool = False  # the run itself cannot be judged
    change: ShareChange | None = None

    def summary(self) -> str:
        return f"{self.detail} Got worse: {listed(self.queries)}." if self.queries else self.detail


@dataclass(frozen=True)
class GateVerdict:
    run: str
    checks: list[Check]
    notes: list[Note]
    scorecards: Sequence[Table] = ()  # those of the run's report, for the Markdown

    @classmethod
    def unjudged(cls, run: str, reason: str) -> "GateVerdict":
        return cls(run, [Check("the run can be judged", False, reason, voids_run=True)], [])

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def void(self) -> bool:
        return any(check.voids_run for check in self.checks)

    def lines(self) -> Iterator[str]:
        yield from (f"{'PASS' if check.passed else 'FAIL'}  {check.name}: {check.summary()}" for check in self.checks)
        yield from (f"Changed: {sentence}" for sentence in self._differences())
        yield from (f"Note: {note}" for note in self.notes)
        yield f"The gate {'passed' if self.passed else 'failed'}."

    def as_json(self) -> str:
        content = {"passed": self.passed, **asdict(self)}
        del content["scorecards"]
        return json.dumps(content, ensure_ascii=False, indent=2) + "\n"

    def as_markdown(self) -> str:
        """For a pull request: what changed, then the checks with the failed ones first, then the scorecard."""
        checks = sorted(self.checks, key=lambda check: check.passed)
        rows = [["pass" if check.passed else "FAIL", check.name, check.summary()] for check in checks]
        blocks = [
            f"## Robustness gate {'passed' if self.passed else 'failed'}: {markdown_text(self.run)}\n",
            "".join(f"- {markdown_text(sentence)}\n" for sentence in self._what_changed()),
            as_markdown(["Result", "Check", "Detail"], rows),
            *(f"{markdown_text(each.caption)}\n\n{as_markdown(each.columns, each.rows)}" for each in self.scorecards),
            *(f"{markdown_text(note)}\n" for note in self.notes),
        ]
        return "\n".join(block for block in blocks if block)

    def _what_changed(self) -> Iterator[str]:
        for check in self.checks:
            if check.name == UNATTACKABLE:
                yield f"{check.name.capitalize()}. {check.detail}"
            if check.change:
                yield check.change.in_words()
                yield f"Got worse: {listed(check.queries)}." if check.queries else "No query got worse."
        yield from self._differences()

    def _differences(self) -> list[str]:
        """Between the run and its baseline."""
        return list(dict.fromkeys(each for check in self.checks if check.change for each in check.change.settings))

    def as_junit(self) -> bytes:
        from junitparser import Error, Failure, JUnitXml, TestCase, TestSuite

        suite = TestSuite(_xml_text(f"cig-audit: {self.run}"))
        for check in self.checks:
            case = TestCase(_xml_text(check.name), classname="cig-audit", time=0)
            if not check.passed:  # before the output: schemas fix the order
                kind = Error if check.voids_run else Failure
                case.result = [kind(_xml_text(check.summary()), kind.__name__)]
            case.system_out = _xml_text("\n".join([check.detail, *check.queries, *self._differences(), *self.notes]))
            suite.add_testcase(case)
        suite.update_statistics()  # totals on the document would break Jenkins's schema
        document, file = JUnitXml(), io.BytesIO()
        document.add_testsuite(suite)
        document.write(file)
        return file.getvalue()


def _xml_text(text: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
