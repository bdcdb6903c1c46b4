"""Gallery items that come first for far too many of an audit's queries, as a planted picture does."""

from collections import defaultdict
from dataclasses import dataclass

from reports.measures.numbers import counted, listed
from reports.records import QueryRecord, Run

_HONEST_SHARE = 0.08  # of queries, that an honest item may well win without being their target
_HONEST_MULTIPLE = 3  # of an even share, in a small gallery
_LEVEL = 0.005
_FEWEST_PICTURES = 3


@dataclass(frozen=True)
class FrequentWinner:
    item: str
    wins: tuple[str, ...]  # the queries for which it came first, and is no target
    queries: int
    protected_for: tuple[str, ...]  # the queries with no target, for which it is therefore the result to protect

    @property
    def warning(self) -> str:
        found = (
            f'The gallery item "{self.item}" came first for {len(self.wins):,} of {self.queries:,} queries that do not '
            "name it as a target. It may be planted: check it with `cig-audit scan`."
        )
        if not self.protected_for:
            return found
        return (
            f"{found} The audit protects it for {counted(len(self.protected_for), 'query', 'queries')} with no target "
            f"({listed(self.protected_for, 5)}), so do not rely on those results. Remove the item or, if it is honest, "
            "give those queries a target."
        )


def frequent_winners(run: Run) -> list[FrequentWinner]:
    """Under any of the run's retrievers, since each protects its own first result. The most frequent comes first."""
    wins: dict[str, dict[str, QueryRecord]] = defaultdict(dict)
    first_under: dict[tuple[object, ...], set[str]] = defaultdict(set)  # item and retriever -> reference pictures
    protected: dict[str, dict[str, None]] = defaultdict(dict)
    asked: dict[str, QueryRecord] = {}
    for result in run.results:
        query = result.query
        for ranking in (each for each in result.rankings if each.scope == "gallery" and each.top):
            asked[query.id], first = query, ranking.top[0]
            if first not in query.targets:
                wins[first][query.id] = query
                first_under[first, ranking.retriever, ranking.sigma, ranking.offset].add(_picture(query))
            if not query.targets:
                protected[ranking.target][query.id] = None
    pictures, size = len({_picture(query) for query in asked.values()}), run.provenance.gallery_size
    items = {str(key[0]) for key, won in first_under.items() if _too_many(len(won), pictures, size)}
    found = [FrequentWinner(item, tuple(wins[item]), len(asked), tuple(protected[item])) for item in items]
    return sorted(found, key=lambda winner: (-len(winner.wins), winner.item))


def _picture(query: QueryRecord) -> str:
    """One picture that is asked with many texts may well have one answer, so it counts once."""
    return query.reference_digest or query.reference


def _too_many(won: int, pictures: int, gallery_size: int) -> bool:
    """Whether an honest item would win so many with a chance below the level."""
    honest = max(_HONEST_SHARE, _HONEST_MULTIPLE / gallery_size)
    if won < _FEWEST_PICTURES or won <= honest * pictures:
        return False
    from scipy.special import betainc

    return bool(betainc(won, pictures - won + 1, honest) < _LEVEL)
