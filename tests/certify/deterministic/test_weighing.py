"""Certificates of a student that is weighed against the mean, the text and the pictures' looks."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import Bounds, LinearConstraint, milp

from certify.deterministic import Prover
from certify.deterministic.bounds import Box, Sphere, Tangent
from certify.rivals import Vectors
from cig_core.data.preprocessing import LinearResize, Preprocessing
from cig_core.errors import InputError
from cig_core.students import load_student
from cig_core.students.mlp import Group, Layout
from cig_core.students.weighing import Looks, Weighing, item_columns
from tests.certify.deterministic.test_bounds import TINY, as_matrices
from tests.support.students import as_student, random_mlp, reweigh, save_mlp

ALL_PARTS = {"student": 0.5, "mean": 0.25, "thumbnail": 0.4, "thumbnail_spread": 2, "edges": 0.3, "edges_spread": 0.05}


def prover_of(student, vectors, pictures):
    return Prover(student, Vectors(vectors).with_looks(item_columns(student.looks(pictures)).to(vectors)))


def by_one_pixel(*colours):
    """Nothing counts but the thumbnail, with γ/s = 1."""
    network = random_mlp(Layout(groups=[Group(filters=1, kernel=1)], directions=1), size=1, dimension=2)
    student = as_student(network, student=0, mean=0, thumbnail=1)
    return prover_of(student, torch.eye(2).double(), torch.tensor(colours, dtype=torch.float64).view(2, 3, 1, 1))


def test_the_worked_value():
    prover, x = by_one_pixel((0.6, 0.5, 0.5), (0.3, 0.4, 0.5)), torch.full((3, 1, 1), 0.5)
    (target, rival), proofs = prover.scores(x[None], None)[0], prover.at(x, None)
    assert target - rival == pytest.approx(0.04)
    assert 0.99 * 12.75 < proofs.steps(0, 1) < 12.75
    assert 0.99 * 0.06325 < proofs.radius(0, 1) < 0.04 / 0.4**0.5
    assert proofs.steps_on_ladder([0, 1], 1) == [8, 0]


@pytest.mark.parametrize(("level", "lead"), list(product([3, 128, 201, 254], [-1e-8, 0, 1e-12, 1e-8])))
def test_a_step_that_ends_midway_between_two_thumbnails_is_not_certified(level, lead):
    middle = (level - 1) / 255 - lead
    prover = by_one_pixel((middle + 0.004, 0, 0), (middle - 0.004, 0, 0))
    proofs = prover.at(LinearResize(Preprocessing(8), 1)(Image.new("RGB", (9, 7), (level, 0, 0))), None)
    assert 0.98 < proofs.steps(0, 1) < 1
    assert 0.98 / 255 < proofs.radius(0, 1) < 1 / 255


class Formula:
    """The documented score of 4 × 4 pictures, with 2 × 2 cells, written out as one layer of ReLUs."""

    def __init__(self, network, mean, vectors, pictures):
        values = np.eye(48).reshape(48, 3, 4, 4)
        self.thumbnail = values.reshape(48, 3, 2, 2, 2, 2).mean(axis=(3, 5)).reshape(48, 12).T
        grey, pairs = values.mean(axis=1), [(0, 0, 0, 1), (0, 0, 1, 0), (0, 0, 1, 1), (0, 1, 1, 0)]
        maps = [grey[:, a : a + 3, b : b + 3] - grey[:, c : c + 3, d : d + 3] for a, b, c, d in pairs]
        self.differences = np.stack(maps, axis=1).reshape(48, 36).T
        thirds = np.array([[2, 1, 0], [0, 1, 2]]) / 3
        self.cells = np.kron(np.eye(4), np.kron(thirds, thirds))
        self.network, self.mean, self.vectors, self.pictures = network, mean, vectors, pictures

    def edges(self, x):
        return self.cells @ (np.abs(self.differences @ x) - 0.06).clip(0, 0.15)

    def scores(self, x, w):
        h = self.network(torch.tensor(x).view(1, 3, 4, 4))[0].numpy()
        apart = [
            0.4 / 2 * np.sum((self.thumbnail @ (x - each)) ** 2)
            + 0.3 / 0.05 * np.sum((self.edges(x) - self.edges(each)) ** 2)
            for each in self.pictures
        ]
        return self.vectors @ (0.5 * (h - self.mean) + 0.25 * self.mean + w) - apart

    def worst_picture(self, target, rival, lower, upper):
        """The edges' clamp is relu(d − 0.06) − relu(d − 0.21), and the same for −d."""
        first, bias, second = as_matrices(self.network)
        of_student = 0.5 * (self.vectors[target] - self.vectors[rival]) @ self.network.basis.numpy() @ second
        of_edges = 2 * 0.3 / 0.05 * (self.edges(self.pictures[target]) - self.edges(self.pictures[rival])) @ self.cells
        linear = 2 * 0.4 / 2 * self.thumbnail.T @ self.thumbnail @ (self.pictures[target] - self.pictures[rival])
        first = np.vstack([first, *(sign * self.differences for sign in (1, 1, -1, -1))])
        bias = np.r_[bias, np.repeat([-0.06, -0.21, -0.06, -0.21], 36)]
        return minimiser(first, bias, np.r_[of_student, of_edges, -of_edges, of_edges, -of_edges], linear, lower, upper)


def minimiser(first, bias, c, linear, lower, upper):
    """Of c·relu(W₁x + b₁) + linear·x over a box. The unknowns are x, each unit's output, and whether it is on."""
    middle, reach = first @ (lower + upper) / 2 + bias, np.abs(first) @ (upper - lower) / 2
    low, high, one, units = (middle - reach).clip(max=0), (middle + reach).clip(0), np.eye(len(c)), len(c)
    constraints = [
        LinearConstraint(np.hstack([-first, one, 0 * one]), lb=bias),
        LinearConstraint(np.hstack([-first, one, -low * one]), ub=bias - low),
        LinearConstraint(np.hstack([0 * first, one, -high * one]), ub=0),
    ]
    bounds = Bounds(np.r_[lower, np.zeros(units), low == 0], np.r_[upper, high, (high > 0) | (low == 0)])
    cost, whole = np.r_[linear, c, np.zeros(units)], np.r_[np.zeros(len(lower) + units), np.ones(units)]
    return milp(cost, constraints=constraints, integrality=whole, bounds=bounds, options={"mip_rel_gap": 0}).x[:48]


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_an_exact_solver_finds_no_certificate_too_large_with_all_the_parts(seed, monkeypatch):
    monkeypatch.setattr("cig_core.students.weighing._CELLS", 2)
    rng, network = np.random.default_rng(seed), random_mlp(TINY, size=4, dimension=3, seed=seed).double()
    x = rng.uniform(-0.1, 1.1, 48).clip(0, 1)
    pictures, mean, w = (x + rng.normal(0, 0.15, (5, 48))).clip(0, 1), rng.normal(0, 0.1, 3), rng.normal(0, 0.02, 3)
    vectors = F.normalize(torch.tensor(1 + rng.normal(0, 0.5, (5, 3))))
    student = as_student(network, **ALL_PARTS, mean_embedding=mean.tolist())
    prover = prover_of(student, 3 * vectors, torch.tensor(pictures).view(5, 3, 4, 4))
    formula, picture = Formula(network, mean, vectors.numpy(), pictures), torch.tensor(x).view(3, 4, 4)
    fixed = student.fixed_part(torch.tensor(w))
    scores = formula.scores(x, w)
    assert np.ptp(prover.scores(picture[None], fixed)[0].numpy() - scores) < 1e-7
    target = int(scores.argmax())

    def passing(steps):
        box = (x - steps / 255).clip(0, 1), (x + steps / 255).clip(0, 1)
        worst = {j: formula.scores(formula.worst_picture(target, j, *box), w) for j in range(5) if j != target}
        return sum(found[target] <= found[j] for j, found in worst.items())

    for places in (1, 2):
        steps = prover.at(picture, fixed).steps(target, places)
        assert passing(steps) < places <= passing(3 * steps)


@pytest.mark.parametrize("size", [8, 24, 32, 50])
def test_the_looks_stay_within_their_interval_and_their_lipschitz_constant(size):
    looks, x = Looks(Weighing(**ALL_PARTS), size), 0.4 + 0.2 * torch.rand(1, 3, size, size).double()
    least, greatest = looks.between(x - 0.02, x + 0.02)
    corners = looks(x + 0.02 * torch.randn(50, 1, size, size).sign())
    assert (least - 1e-12 <= corners).all() and (corners <= greatest + 1e-12).all()
    for weighing in ({"thumbnail": 2}, {"edges": 2}):
        looks = Looks(Weighing(**weighing), size)
        stripes = (0.13 * (torch.arange(size) * min(size, 32) // size % 2)).expand(1, 3, size, size).double()
        change = torch.randn_like(stripes)
        for _ in range(10):  # the power method, where the edges are as steep as they get
            change = (1e-4 * change / change.norm()).requires_grad_()
            moved = (looks(stripes + change) - looks(stripes)).norm()
            (change,) = torch.autograd.grad(moved, change)
        assert 0.5 * looks.lipschitz < moved / 1e-4 <= looks.lipschitz * (1 + 1e-9)


@pytest.mark.parametrize("parts", [{}, {"student": 0}, {"edges": 0}, {"student": 0, "thumbnail": 0}])
def test_the_screen_covers_the_looks(parts):
    """The nearest rivals by score are harmless, since they look like the target. The dangerous ones are far behind."""
    x, student = 0.3 + 0.4 * torch.rand(3, 8, 8), as_student(random_mlp(), **ALL_PARTS | parts, mean_embedding=[0] * 24)
    pictures = torch.cat([x.expand(31, -1, -1, -1), (x + 0.2 * torch.randn(200, 3, 8, 8)).clamp(0, 1)])
    w, aside = F.normalize(torch.randn(2, 24))
    vectors = torch.cat([w + torch.linspace(0, 0.1, 31)[:, None] * aside, w + 0.01 * torch.randn(200, 24)])
    prover, fixed = prover_of(student, vectors, pictures), student.fixed_part(20 * w)
    scores, tangent = prover.scores(x[None], fixed)[0], Tangent(prover.weights, x.double())
    target = int(scores.argmax())
    differences = prover.vectors.unit([target]) - prover.vectors.unit(np.delete(np.arange(231), target))
    leads, pairs = (
        differences @ prover.queries(x[None], fixed)[0],
        tangent.pairs(differences),
    )

    def uncleared(ball):
        of_student = torch.minimum(ball.by_tangent(pairs), ball.by_relaxation(pairs.c))
        return int((leads <= of_student + ball.by_looks(differences[:, 24:-1])).sum())

    proofs = prover.at(x, fixed)
    for places in (1, 10):
        steps, radius = proofs.steps(target, places), proofs.radius(target, places)
        assert uncleared(Box(tangent, steps / 255)) < places <= uncleared(Box(tangent, 1.02 * steps / 255))
        assert uncleared(Sphere(tangent, radius)) < places <= uncleared(Sphere(tangent, 1.02 * radius))
        assert proofs.steps_on_ladder([target], places)[0] <= steps


@pytest.mark.parametrize(
    "weighing",
    [
        {"student": -1},
        {"edges": -0.1},
        {"thumbnail_spread": 0},
        {"thumbnail": float("nan")},
        {"colour": 1},
        {"mean": 0, "mean_embedding": [1.0]},
    ],
)
def test_a_weighing_that_the_bound_does_not_cover_is_refused(tmp_path, weighing):
    with pytest.raises(InputError, match=r"is damaged.*weighing"):
        load_student(reweigh(save_mlp(tmp_path, random_mlp()), **weighing), torch.device("cpu"))
