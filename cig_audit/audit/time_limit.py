"""--time-limit: the order in which work is done before the deadline, and how many samples there is time for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log

from cig_audit.audit.forecast import seconds_for_a_sample
from cig_audit.audit.job import ALL_WORK
from cig_audit.audit.prepared import PreparedRun
from cig_audit.pipeline.parts import voting_of
from reports.records import QueryResult, Work

WORKING_SHARE = 0.95  # of the limit. The rest is for the report
_SHARE_OF_ONE_PASS = 2 / 3  # of the time that is left, where other work waits
_QUERIES_WANTED = 20  # samples are given up before queries are, down to this many
_LEAST_N = 100


@dataclass(frozen=True)
class Pass:
    """One walk through the queries."""

    work: frozenset[Work]
    share: float = 1.0  # of the time that is left

    def deadline(self, end: float | None) -> float | None:
        now = time.time()
        return None if end is None else now + self.share * (end - now)


def passes(run: PreparedRun) -> list[Pass]:
    """What is deployed comes first: a plain retriever's attacks, or else the certificates."""
    settings, everything = run.settings, Pass(ALL_WORK)
    if settings.machine.time_limit is None or settings.attacks.attack == "none" or not settings.draws_noise:
        return [everything]
    certificates = Pass(frozenset({"certificates"}), _SHARE_OF_ONE_PASS)
    if settings.deployed == "plain":
        return [Pass(frozenset({"plain attacks"}), _SHARE_OF_ONE_PASS), certificates, everything]
    return [certificates, Pass(frozenset({"other attacks"}), _SHARE_OF_ONE_PASS), everything]


def affordable_samples(run: PreparedRun, seconds: float) -> int:
    """It rests on the time that copies take, and on no sample that a certificate will use."""
    asked, each = run.settings.certificates, seconds_for_a_sample(run)
    if not each or not asked.certify:
        return asked.n
    # With fewer, a query that every sample keeps could still not be certified.
    needed = max(voting_of(run.context.spec).needed_share(k) for k in asked.k)
    least = max(_LEAST_N, 2 * floor(log(asked.alpha) / log(max(needed, 0.5))))
    return min(asked.n, max(least, int(seconds / each / min(run.context.planned, _QUERIES_WANTED))))


def given_up(results: Sequence[QueryResult], untried: int, n: int, asked_n: int) -> list[str]:
    pending = [set(result.query.pending) for result in results]
    cuts = []
    if n < asked_n:
        cuts.append(f"each certificate has {n:,} samples, not {asked_n:,}, so radii are smaller")
    if untried:
        cuts.append(f"{len(results):,} of the {len(results) + untried:,} queries are audited, drawn by the seed")
    if uncertified := sum("certificates" in work for work in pending):
        cuts.append(f"{uncertified:,} queries have no certificate")
    if unattacked := sum(bool(work - {"certificates"}) for work in pending):
        cuts.append(f"{unattacked:,} queries lack some of their attacks")
    return [f"To keep to the time limit, {cut}." for cut in cuts]
