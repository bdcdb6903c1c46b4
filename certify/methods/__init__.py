"""The ways to turn samples into a radius. The first that a retriever can have is its default."""

from certify.methods import deterministic, margins, quantile, votes
from certify.methods.method import Method

_OF_THE_MEAN = (quantile.METHOD, margins.TEXT_MARGIN, margins.RETRIEVALGUARD)
_OF_OTHERS = (votes.MAJORITY_VOTE, votes.SERVED, deterministic.METHOD)
METHODS: dict[str, Method] = {method.name: method for method in (*_OF_THE_MEAN, *_OF_OTHERS)}
