"""Picks the queries that are attacked for their small certificates, apart from the random sample."""

from math import inf

from reports.records import QueryResult, Run


def weakest_left(run: Run, count: int) -> list[QueryResult]:
    """Of the `count` least certified queries outside the sample, those that have not been attacked yet."""
    outside = [each for each in run.results if not each.query.attacked and _least_radius(run, each) < inf]
    outside.sort(key=lambda result: (_least_radius(run, result), result.query.position))
    return [result for result in outside[:count] if not result.attacks]


def _least_radius(run: Run, result: QueryResult) -> float:
    """By the headline method. Where the target is missed with no attacker, there is nothing to attack."""
    rows = sorted((row for row in result.certificates if row.method == run.headline_method), key=lambda row: row.n)
    last = {(row.scope, row.sigma, row.offset, row.k): row for row in rows}
    return min((row.radius for row in last.values() if row.status != "miss"), default=inf)
