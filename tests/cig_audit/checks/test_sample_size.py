"""An n that can prove nothing is named as the cause."""

from math import log

import pytest

from certify.methods import METHODS
from certify.methods.method import Claim
from certify.voting import Voting
from cig_audit.audit.forecast import too_few_samples
from tests.support.world import radii


def test_ten_samples_prove_nothing_and_the_run_says_which_n_would(cli, world):
    """The band spends α/n on its lowest score, so the picture alone proves something once (α/n)^(1/n) > 1/2."""
    least = next(n for n in range(1, 100) if (0.001 / n) ** (1 / n) > 0.5)
    ran = cli("run", world.flags(), "--n 10 --k 1 --subset 1")
    assert radii(world.results(), method="quantile") == [0]
    for said in (ran.err, (world.root / "run" / "report.html").read_text()):
        assert "n = 10 is too small for quantile" in said
        assert f"It takes n = {least} " in " ".join(said.split())


def test_the_served_retriever_needs_more_samples_than_a_majority():
    """One copy decides a request, so p* = 1 − β, and n samples show at most α^(1/n)."""
    least = int(log(0.001) / log(0.99)) + 1
    claims = [Claim(1, 0.001, Voting(samples=1, beta=0.01))]
    (notice,) = too_few_samples(claims, least - 1, METHODS["served"], 2)
    assert f"It takes n = {least} " in notice
    assert not list(too_few_samples(claims, least, METHODS["served"], 2))


@pytest.mark.parametrize("method", ["quantile", "vote", "served"])
def test_a_usual_n_gets_no_notice(method):
    assert not list(too_few_samples([Claim(k, 0.001, Voting(early=True)) for k in (1, 5)], 100, METHODS[method], 2))
