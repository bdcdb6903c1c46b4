"""Audits the queries of a small model side by side, each on its own share of the processor's cores.

An attack is a chain of steps on a few small pictures, and a second core does not make such a step any faster.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import replace
from itertools import islice
from threading import Event

import torch

from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import Done, Job
from cig_audit.execute.prepared import PreparedRun
from cig_core.batches import Batches, lane_count, lane_pool

_LARGEST_SIDE = 64  # of the model's input. Work on larger pictures divides well among cores, and takes much memory
_KEPT_BYTES = 31 * 2**20


def suit(run: PreparedRun, queries: int) -> bool:
    """A user's code may draw from the global generators, an index has one connection, and it takes a single auditor to
    sample a shared reference only once."""
    retriever = run.retriever
    fills_the_lanes = not run.settings.machine.ray and 1 < lane_count() <= queries
    small = max(retriever.plain.image_size, retriever.smoothed.image_size) <= _LARGEST_SIDE
    thread_safe = retriever.batches.side_by_side and retriever.smoothed_batches.side_by_side
    only_our_code = not retriever.may_change and retriever.surrogate is None and run.context.index is None
    return fills_the_lanes and small and thread_safe and only_our_code and not run.inputs.shared_references


def side_by_side(run: PreparedRun, jobs: Iterable[Job]) -> Iterator[Done]:
    """Results as they finish. If the caller stops, or one query raises, the others end after their current batch."""
    _keep_freed_memory()
    jobs, stopped = iter(jobs), Event()
    running: dict[Future[Done], Auditor] = {}
    try:
        for first in islice(jobs, lane_count()):
            auditor = _auditor(run, stopped)
            running[lane_pool().submit(auditor.audit, first)] = auditor
        while running:
            ready = wait(running, return_when=FIRST_COMPLETED).done.pop()
            auditor, done = running.pop(ready), ready.result()
            if (job := next(jobs, None)) is not None:
                running[lane_pool().submit(auditor.audit, job)] = auditor
            yield done
    finally:
        stopped.set()
        wait(running)


def _auditor(run: PreparedRun, stopped: Event) -> Auditor:
    """Its batches stay in its own lane."""

    def end_if_stopped(_: int) -> None:
        if stopped.is_set():
            raise CancelledError

    plain, smoothed = (
        Batches(each.size, progress=end_if_stopped) for each in (run.retriever.batches, run.retriever.smoothed_batches)
    )
    return Auditor(replace(run.retriever, batches=plain, smoothed_batches=smoothed), run.context, 1 / lane_count())


def _keep_freed_memory() -> None:
    """Once glibc has freed a block of this size, it keeps smaller ones for the next batch, and does not return them."""
    torch.empty(_KEPT_BYTES, dtype=torch.uint8)
