"""Common corruptions: recall after each everyday change, the means, and each one's paired change from clean."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from reports.measures.attacks import Trial
from reports.measures.numbers import Change, Share
from reports.records import AttackRecord

Kept = dict[int, float]  # by a query's place in its view: the share of some changes under which it kept its result


@dataclass(frozen=True)
class Recall:
    """Of the queries to which such a change was made."""

    share: Share
    change: Change | None  # from the same queries' clean recall


@dataclass(frozen=True)
class Row:
    name: str
    recall: Recall  # the mean over its severities, if it has any
    severities: dict[int, Recall]
    records: list[list[AttackRecord]]  # for each strength of one kind of change, the mildest first


@dataclass(frozen=True)
class Corruptions:
    """Of one retriever at one K, over the queries that were drawn at random. The records say which changes there are,
    so a run of any age has its table."""

    trial: Trial

    @property
    def clean(self) -> Row:
        return Row("clean", replace(self._recall(self._clean), change=None), {}, [])

    @cached_property
    def kinds(self) -> list[Row]:
        """Mirroring and paraphrasing have no severities."""
        rows = []
        for name, levels in self._levels.items():
            kept = list(map(_kept, levels))
            severities = dict(enumerate(map(self._recall, kept), 1)) if len(levels) > 1 else {}
            records = [[record for i in level.sample for record in level.rows[i]] for level in levels]
            rows.append(Row(name, self._recall(_mean(kept)), severities, records))
        return rows

    @property
    def mean(self) -> Row:
        """Each kind counts once."""
        kinds = [list(map(_kept, levels)) for levels in self._levels.values()]
        severities = {
            severity: self._recall(_mean(kind[severity - 1] for kind in kinds if len(kind) >= max(2, severity)))
            for severity in sorted({severity for row in self.kinds for severity in row.severities})
        }
        return Row("mean", self._recall(_mean(map(_mean, kinds))), severities, [])

    @property
    def worst(self) -> Row:
        """A query counts only if it keeps its result under every change. This is what a gate judges."""
        standings = {i: self.trial.standing(i, 0) for i in self.trial.sample}
        kept: Kept = {i: standing == "held" for i, standing in standings.items() if standing != "not tried"}
        return Row("worst case", self._recall(kept), {}, [])

    @cached_property
    def _levels(self) -> dict[str, list[Trial]]:
        levels = defaultdict(list)
        for example, own in self.trial.variants():
            if _kept(own):
                levels[example.variant].append(own)
        return levels

    @cached_property
    def _clean(self) -> Kept:
        trial = self.trial
        hits = trial.view.clean_hits(trial.retriever, trial.k)
        return {i: hits.get(trial.view.results[i].query.id, 0) for i in trial.sample}

    def _recall(self, kept: Kept) -> Recall:
        before = [self._clean[query] for query in kept]
        after = list(kept.values())
        share = Share.of(after, self.trial.unattacked)
        if after and {*before, *after} <= {0, 1}:
            return Recall(share, Change.of_flags(before, after))
        return Recall(share, Change.of_values(before, after))


def _kept(level: Trial) -> Kept:
    """A query may have several paraphrases. A change on which the retriever failed is lost."""
    made = {i: [row.outcome for row in level.rows[i] if row.outcome != "not-run"] for i in level.sample}
    return {i: outcomes.count("held") / len(outcomes) for i, outcomes in made.items() if outcomes}


def _mean(parts: Iterable[Kept]) -> Kept:
    values = defaultdict(list)
    for part in parts:
        for query, kept in part.items():
            values[query].append(kept)
    return {query: fmean(own) for query, own in values.items()}
