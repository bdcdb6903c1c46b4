"""Work in batches that fit the memory."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from cig_core.errors import OutOfTime

T = TypeVar("T")

_MOST_LANES = 4


@dataclass
class Batches:
    """Halves its size, and keeps it there, whenever the device runs out of memory."""

    size: int
    side_by_side: bool = False  # the work may run in several threads at once
    progress: Callable[[int], None] = lambda count: None
    deadline: float | None = None  # by time.time(). No batch starts after it

    @staticmethod
    def size_for(image_size: int, device: torch.device) -> int:
        images, most = (16, 128) if device.type == "cpu" else (256, 2048)
        return max(1, min(most, images * 224**2 // image_size**2))

    def keep_deadline(self) -> None:
        if self.deadline is not None and time.time() > self.deadline:
            raise OutOfTime

    def map(self, work: Callable[[range], T], indices: range, cost: int = 1) -> Iterator[T]:
        """`work` on consecutive parts of `indices`, each of which weighs as much as `cost` images."""
        while indices:
            self.keep_deadline()
            part = indices[: max(1, self.size // cost)]
            try:
                result = work(part)
            except torch.OutOfMemoryError:
                if len(part) == 1:
                    raise
                self.size = len(part) // 2 * cost
                continue
            yield result
            self.progress(len(part))
            indices = indices[len(part) :]

    def map_in_lanes(self, work: Callable[[range], T], indices: range) -> Iterator[T]:
        """As `map`, without gradients. On the CPU, a batch for each core beats all cores on each batch: small
        operations do not divide well, and one lane draws its noise while another multiplies."""
        lanes = _lane_count()
        work = torch.no_grad()(work)
        if not self.side_by_side or lanes == 1:
            yield from self.map(work, indices)
            return
        size = max(1, min(self.size, -(-len(indices) // lanes)))
        pool = _pool(lanes, torch.get_num_threads() // lanes)
        waiting: deque[Future[T]] = deque()
        for start in range(0, len(indices), size):
            self.keep_deadline()
            waiting.append(pool.submit(work, indices[start : start + size]))
            if len(waiting) > lanes:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """Fills one block as the parts come. A list of small survivors among large temporaries would fragment the heap."""
    rows, filled = None, 0
    for part in parts:
        rows = part.new_empty(count, *part.shape[1:]) if rows is None else rows
        rows[filled : filled + len(part)] = part
        filled += len(part)
    assert rows is not None
    return rows


def _lane_count() -> int:
    """Into how many equal parts this thread's cores are divided."""
    return max(count for count in range(1, _MOST_LANES + 1) if torch.get_num_threads() % count == 0)


@cache
def _pool(lanes: int, threads: int) -> ThreadPoolExecutor:
    """A thread for each lane, in which torch uses only that lane's cores."""

    def start() -> None:
        torch.get_num_threads()  # torch sets up a thread on first use, which would undo the next line
        torch.set_num_threads(threads)

    return ThreadPoolExecutor(lanes, initializer=start)
