"""The ways to turn samples into a radius. The first that a retriever can have is its default."""

from certify.methods import deterministic, margins, quantile, votes
from certify.methods.method import Method

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        quantile.METHOD,
        margins.TEXT_MARGIN,
        margins.RETRIEVALGUARD,
        votes.MAJORITY_VOTE,
        votes.SERVED,
        deterministic.METHOD,
    )
}
