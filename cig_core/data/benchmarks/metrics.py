"""Retrieval metrics, as fractions."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from cig_core.data.benchmarks.base import Entry

Ranked = Mapping[str, Sequence[str]]  # query id -> names, best first


def recalls(entries: Sequence[Entry], ranked: Ranked, ks: Iterable[int], name: str = "Recall") -> dict[str, float]:
    """The share of queries whose main target is in the top K."""
    return {f"{name}@{k}": fmean(entry.targets[0] in ranked[entry.id][:k] for entry in entries) for k in ks}


def mean_average_precision(entries: Sequence[Entry], ranked: Ranked, k: int) -> float:
    def average_precision(entry: Entry) -> float:
        places = [place for place, name in enumerate(ranked[entry.id][:k], 1) if name in entry.targets]
        return sum(hits / place for hits, place in enumerate(places, 1)) / min(k, len(entry.targets))

    return fmean(map(average_precision, entries))


def by_category(entries: Sequence[Entry], ranked: Ranked, ks: Sequence[int]) -> dict[str, float]:
    """Recall in each category, and the categories' unweighted mean."""
    groups = dict.fromkeys(entry.group for entry in entries)
    each = {group: recalls([entry for entry in entries if entry.group == group], ranked, ks) for group in groups}
    mean = {f"Recall@{k}": fmean(scores[f"Recall@{k}"] for scores in each.values()) for k in ks}
    return mean | {f"{group}/{name}": value for group, scores in each.items() for name, value in scores.items()}
