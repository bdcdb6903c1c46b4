"""The search of a bounded student, and the proof that an item stays among its first results.

A rival is *cleared* in a ball if the target's lead over it exceeds a bound on its fall, plus all rounding errors. The
target keeps one of R places while fewer than R rivals are not cleared. What is cleared in a ball is cleared in every
smaller one, since it is the true lead that is then known to be positive.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from certify.deterministic.bounds import Ball, Box, Pairs, Sphere, Tangent, Weights
from certify.rivals import TIE, Floats, Vectors
from cig_core.data.queries import Rows
from cig_core.errors import NoDirectionError, QueryError
from cig_core.students import Student
from cig_core.students.mlp import Mlp
from cig_core.students.weighing import Looks

LADDER = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # steps

_CAST = 2.0**-23  # twice what two casts to float32 can add to a difference; the rest covers the resize's sums
_CANCELLATION = 1e-9  # of ‖a‖² + ‖b‖². With n terms, ‖a‖² + ‖b‖² − 2a·b errs by about 2n·2⁻⁵³ of that at most
_PRECISION = 1 / 128  # a search ends when its bracket is this share of the size
_SMALLEST = 2.0**-12  # of a search's first size
_SPARE_RIVALS = 12  # a search starts with this many rivals more than there are places
_PAIRS_AT_ONCE = 48
_ROWS_AT_ONCE = 8192


class Prover:
    """One student and one gallery. It never changes, so threads may share it."""

    def __init__(self, student: Student, vectors: Vectors) -> None:
        if student.weighed_network is None:
            raise ValueError("only an mlp student can be bounded")
        self.student = student
        self.network = student.weighed_network
        self.vectors = vectors
        self.weights = Weights(self.network, student.looks)
        basis, width = self.network.basis, student.looks.width
        if len(basis) != vectors.dimension:
            raise QueryError(f"the student has dimension {len(basis)}, but the gallery has {vectors.dimension}")
        if vectors.raw.shape[1] != len(basis) + width + bool(width):
            raise ValueError("the gallery does not have the looks that the student's weighing asks for")
        self.looks = slice(len(basis), len(basis) + width)  # of an item's columns
        self.projected = basis.new_empty(len(vectors), basis.shape[1], dtype=torch.float32)  # basisᵀv, for screening
        longest_looks = basis.new_zeros(())
        for rows in self._chunks():
            items = vectors.raw[rows].double() / vectors.lengths[rows, None]
            self.projected[rows] = items[:, : len(basis)] @ basis
            longest_looks = torch.maximum(longest_looks, items[:, len(basis) :].norm(dim=1).max())
        self.projection_error = _CAST * float(basis.norm())  # of a difference between two of those rows
        self._magnitude = _magnitude(self.network) + _magnitude_of_looks(student.looks) * float(_checked(longest_looks))
        self._terms = _longest_sum(self.network) + (2 * width + 4 * student.size + 64 if width else 0)

    @torch.no_grad()
    def scores(self, images: Tensor, w: Tensor | None) -> Tensor:
        """(B, G): what the retriever ranks by. The proofs cover this arithmetic, which is float64 throughout."""
        return self.scores_of(self.queries(images, w))

    def queries(self, images: Tensor, w: Tensor | None) -> Tensor:
        """The picture's part of each query vector, plus w."""
        if images.shape[1:] != (3, self.network.size, self.network.size):
            raise ValueError(f"the student takes a side of {self.network.size}, not the shape {tuple(images.shape)}")
        h = self.student.picture_part(images.detach().to(self.network.mix))
        queries = h if w is None else h + w.detach().to(h)
        if not queries.isfinite().all():
            raise NoDirectionError("a query embedding is NaN or infinite")
        return queries

    def scores_of(self, queries: Tensor) -> Tensor:
        # Small results that are kept between the large temporaries would fragment the heap, by gigabytes.
        scores = queries.new_empty(len(queries), len(self.vectors))
        for rows in self._chunks():
            scores[:, rows] = queries @ self.vectors.raw[rows].double().T
        return scores / self.vectors.lengths

    def apart(self, rows: list[int]) -> tuple[Floats, Floats]:
        """Twice (rows, G): no less than their distances from every item, in `projected` and in φ."""
        vectors = self.vectors
        targets, looks = self.projected[rows].double(), vectors.unit(rows)[:, self.looks]
        apart = looks.new_zeros(2, len(rows), len(vectors))
        for part in self._chunks():
            apart[0, :, part] = _no_nearer_than(targets, self.projected[part].double())
            if self.student.looks.width:
                apart[1, :, part] = _no_nearer_than(looks, vectors.raw[part, self.looks] / vectors.lengths[part, None])
        return _checked(apart[0]), _checked(apart[1])

    def at(self, x: Tensor, w: Tensor | None, candidates: Rows | None = None) -> "Proofs":
        """The proofs for one (3, S, S) input. Only `candidates` can be returned, and None stands for every row."""
        return Proofs(self, x, w, candidates)

    def rounding(self, largest_value: float, w_length: float) -> float:
        """A bound on float64's error in a lead, in serving and in the bounds together.

        A chain of sums and products, n operations long, errs by at most n·2⁻⁵³ times the same expression in absolute
        values (Higham, 2002, §3.1), and a ReLU adds nothing. Two scores are served, two give the lead, and a bound
        is a few such expressions: 64 of them is ample.
        """
        return 64 * self._terms * 2.0**-53 * (self._magnitude * (1 + largest_value) + w_length)

    def _chunks(self) -> list[slice]:
        return [slice(start, start + self.vectors.step) for start in range(0, len(self.vectors), self.vectors.step)]


@dataclass(frozen=True)
class _Contest:
    """A target, with the rivals that it leads, and how many of those may pass it."""

    row: int
    rivals: Rows
    spare: int  # negative where the target has no place at x itself
    leads: Floats  # this and those below have an entry for each rival
    apart: Floats  # in the student's directions
    looks_apart: Floats


@dataclass(frozen=True)
class _Test:
    """A ball, and the rounding error to allow for in it."""

    ball: Ball
    rounding: float

    def uncleared(self, leads: Floats, pairs: Pairs, relax: bool) -> Rows:
        """The positions of the pairs whose lead is not above any bound on its fall."""
        room = leads - self.rounding - _checked(self.ball.by_looks(pairs.looks))  # for the student's fall
        left = np.flatnonzero(room <= _checked(self.ball.by_tangent(pairs)))
        if relax and len(left):
            return left[room[left] <= _checked(self.ball.by_relaxation(pairs.c[left]))]
        return left


class Proofs:
    """A size of 0 says that nothing is proved. `ignored` rows are no rivals, as a query's other targets are not."""

    def __init__(self, prover: Prover, x: Tensor, w: Tensor | None, candidates: Rows | None) -> None:
        query = prover.queries(x[None], w)
        if x.min() < 0 or x.max() > 1:
            raise ValueError("the student's input must lie in [0, 1]")
        self._prover = prover
        self._scores = prover.scores_of(query)[0].cpu().numpy()
        self._tangent = Tangent(prover.weights, x.detach().to(query))
        self._query_length = float(query.norm())
        self._w_length = 0.0 if w is None else float(w.detach().norm())
        self._root_of_d = sqrt(x.numel())
        self._is_candidate = np.full(len(self._scores), candidates is None)
        if candidates is not None:
            self._is_candidate[candidates] = True

    def rank(self, row: int, ignored: Collection[int] = ()) -> int:
        """The place of `row` at x itself, from 1. Ties and near-duplicates are ahead of it."""
        return 1 + self._rivals(row, ignored)[1]

    @torch.inference_mode()
    def steps(self, row: int, places: int, ignored: Collection[int] = ()) -> float:
        """An s such that `row` keeps one of the first `places` for every upload within s steps. At most 255."""
        (contest,) = self._contests([row], places, ignored)
        return self._largest(contest, self._box, first=1.0, most=255.0)

    @torch.inference_mode()
    def radius(self, row: int, places: int, ignored: Collection[int] = ()) -> float:
        """The same for an ℓ2 ball at the student's input. At most √D, which spans all pictures."""
        (contest,) = self._contests([row], places, ignored)
        return self._largest(contest, self._sphere, first=0.125, most=self._root_of_d)

    @torch.inference_mode()
    def steps_on_ladder(self, rows: Sequence[int], places: int) -> list[float]:
        """For each row, the last size on the ladder that the two quicker bounds prove."""
        proved = dict.fromkeys(rows, 0.0)
        contests = [each for each in self._contests(list(proved), places, ()) if each.spare >= 0] if rows else []
        for steps in LADDER:
            if not contests:
                break
            test = self._box(steps)
            contests = [
                contest
                for contest, rivals in zip(contests, self._screened(contests, test), strict=True)
                if len(self._uncleared(contest, rivals, test, relax=False, enough=contest.spare + 1)) <= contest.spare
            ]
            proved |= {contest.row: steps for contest in contests}
        return [proved[row] for row in rows]

    def _box(self, steps: float) -> _Test:
        return _Test(Box(self._tangent, steps / 255 + _CAST), self._prover.rounding(1, self._w_length))

    def _sphere(self, radius: float) -> _Test:
        ball = Sphere(self._tangent, radius + _CAST * (self._root_of_d + radius))
        return _Test(ball, self._prover.rounding(1 + radius, self._w_length))

    def _rivals(self, row: int, ignored: Collection[int]) -> tuple[Rows, int]:
        """The rivals that `row` leads, and the number of the others."""
        vectors, is_rival = self._prover.vectors, self._is_candidate.copy()
        is_rival[[row, *ignored]] = False
        leads, rounding = self._scores[row] - self._scores, self._prover.rounding(1, self._w_length)
        behind = is_rival & (leads > rounding) & (vectors.images != vectors.images[row])
        close = np.flatnonzero(behind & (leads <= TIE * self._query_length + rounding))  # as a near-duplicate must be
        target = vectors.unit([row])
        behind[close] = vectors.each(close, lambda v: (v - target).norm(dim=1)) > TIE
        return np.flatnonzero(behind), int(is_rival.sum() - behind.sum())

    def _contests(self, rows: list[int], places: int, ignored: Collection[int]) -> list[_Contest]:
        contests = []
        for row, apart, looks_apart in zip(rows, *self._prover.apart(rows), strict=True):
            rivals, ahead = self._rivals(row, ignored)
            spare = places - 1 - ahead if self._is_candidate[row] else -1
            leads = self._scores[row] - self._scores[rivals]
            contests.append(_Contest(row, rivals, spare, leads, apart[rivals], looks_apart[rivals]))
        return contests

    def _largest(self, contest: _Contest, test_of: Callable[[float], _Test], first: float, most: float) -> float:
        """Searches with the nearest rivals alone, and then tests all the others at the size that it found."""
        if contest.spare < 0:
            return 0.0
        if len(contest.rivals) <= contest.spare:
            return most
        count = min(len(contest.rivals), contest.spare + _SPARE_RIVALS)
        nearest = contest.rivals[np.argpartition(contest.leads, count - 1)[:count]]
        size = self._search(contest, nearest, test_of, first, most)
        if size == 0:
            return 0.0
        test = test_of(size)
        (rivals,) = self._screened([contest], test)
        others = self._uncleared(contest, rivals[~np.isin(rivals, nearest)], test)
        return self._search(contest, np.concatenate([nearest, others]), test_of, first, size) if len(others) else size

    def _search(
        self, contest: _Contest, rivals: Rows, test_of: Callable[[float], _Test], first: float, most: float
    ) -> float:
        """Doubles, then bisects, so that whole numbers of steps are tried. The size that it returns has held.

        After a size has held, the rivals that it did not clear are given up. After one has failed, those that it
        cleared need no other test, since every later size is smaller.
        """
        held, failed = 0.0, np.inf
        spare = contest.spare
        size = min(first, most)
        leads, pairs = self._pairs(contest.row, rivals)
        while True:
            uncleared = test_of(size).uncleared(leads, pairs, relax=True)
            if len(uncleared) <= spare:
                held = size
                spare -= len(uncleared)
                undecided = np.delete(np.arange(len(leads)), uncleared)
            else:
                failed, undecided = size, uncleared
            leads, pairs = leads[undecided], pairs[undecided]
            if held == most or failed - held <= _PRECISION * held or failed <= _SMALLEST * first:
                return held
            size = min(2 * held, most) if failed == np.inf else (held + failed) / 2

    def _screened(self, contests: Sequence[_Contest], test: _Test) -> list[Rows]:
        """For each contest, the rivals that the ellipsoid does not clear, with the most dangerous first.

        Most are cleared by the sphere around the ellipsoid, which needs only their distances.
        """
        prover, ellipsoid, looks_reach = self._prover, test.ball.ellipsoid(), test.ball.looks_reach()
        error = test.rounding + prover.projection_error * float(ellipsoid.axes.norm() + ellipsoid.shift.norm())
        sphere = (1 + _CANCELLATION) * float(torch.linalg.matrix_norm(ellipsoid.axes, 2) + ellipsoid.shift.norm())
        near = [
            np.flatnonzero(~(each.leads - error > sphere * each.apart + looks_reach * each.looks_apart))
            for each in contests
        ]
        rows = np.unique(np.concatenate([each.rivals[which] for each, which in zip(contests, near, strict=True)]))
        targets = prover.projected[[each.row for each in contests]].double()
        falls = np.empty((len(contests), len(rows)))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            items = prover.projected[rows[start : start + _ROWS_AT_ONCE]].double()
            apart = _no_nearer_than(targets @ ellipsoid.axes, items @ ellipsoid.axes)
            moved = items @ ellipsoid.shift - (targets @ ellipsoid.shift)[:, None]
            falls[:, start : start + _ROWS_AT_ONCE] = _checked(apart + moved)
        found = []
        for contest, which, of_student in zip(contests, near, falls, strict=True):
            rivals = contest.rivals[which]
            fall = of_student[np.searchsorted(rows, rivals)] + looks_reach * contest.looks_apart[which] + error
            shares = fall / contest.leads[which]
            left = np.flatnonzero(~(shares < 1))
            found.append(rivals[left[np.argsort(-shares[left])]])
        return found

    def _uncleared(
        self, contest: _Contest, rivals: Rows, test: _Test, relax: bool = True, enough: float = np.inf
    ) -> Rows:
        """Those of `rivals` that no bound clears. It stops once it has found `enough`."""
        uncleared = rivals[:0]
        for start in range(0, len(rivals), _PAIRS_AT_ONCE):
            part = rivals[start : start + _PAIRS_AT_ONCE]
            uncleared = np.concatenate([uncleared, part[test.uncleared(*self._pairs(contest.row, part), relax)]])
            if len(uncleared) >= enough:
                break
        return uncleared

    def _pairs(self, row: int, rivals: Rows) -> tuple[Floats, Pairs]:
        """The lead of `row` over each rival at x, and what the bounds need of each pair."""
        vectors = self._prover.vectors
        return self._scores[row] - self._scores[rivals], self._tangent.pairs(vectors.unit([row]) - vectors.unit(rivals))


def _no_nearer_than(first: Tensor, second: Tensor) -> Tensor:
    """The distances between all their rows, raised by more than this quick way can lose to cancellation."""
    squares = first.square().sum(dim=1, keepdim=True) + second.square().sum(dim=1)
    return torch.addmm(squares, first, second.T, beta=1 + _CANCELLATION, alpha=-2).sqrt_()


def _checked(falls: Tensor) -> Floats:
    values = falls.cpu().numpy()
    if not np.isfinite(values).all():  # a NaN fails every comparison, and would hide a rival
        raise FloatingPointError("a rival's bound is NaN or infinite")
    return values


def _magnitude(network: Mlp) -> float:
    """The length of h for a white picture, with every weight replaced by its absolute value."""
    features = [
        (units.weight.abs().sum(dim=1) + units.bias.abs()).repeat(units.group.cells**2) for units in network.groups
    ]
    return float((network.centre.abs() + network.basis.abs() @ (network.mix.abs() @ torch.cat(features))).norm())


def _magnitude_of_looks(looks: Looks) -> float:
    """The same for (2φ, −1). In absolute values, no entry of φ exceeds 3 times its scale."""
    return 6 * max(looks.thumbnail_scale, looks.edges_scale) * sqrt(looks.width) + 1


def _longest_sum(network: Mlp) -> int:
    """More than the number of operations on any path from a pixel to a score or to a bound."""
    first_layer = sum(
        units.group.shrink**2 + sum(units.weight.shape) + units.pixels.shape[0] * units.pixels.shape[1]
        for units in network.groups
    )
    return 3 * network.size**2 + first_layer + sum(network.mix.shape) + 2 * len(network.basis) + 32
