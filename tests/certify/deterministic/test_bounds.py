"""The bounds on a lead's fall, against worked values and against the true minimum."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import Bounds, LinearConstraint, brentq, milp

from certify.deterministic import Prover
from certify.deterministic.bounds import Box, Sphere, Tangent, Weights
from certify.rivals import Vectors
from cig_core.students.mlp import Group, Layout, Mlp
from tests.support.students import as_student, random_mlp

GREY = torch.full((3, 1, 1), 0.5, dtype=torch.float64)
TINY = Layout(groups=[Group(filters=5, kernel=2, shrink=2), Group(filters=2, kernel=3, patches=2)], directions=3)


def two_units(c, constant):
    """With the gallery (1, 0) and (−1, 0), the lead of the first is c·relu(z) + constant."""
    network = Mlp(Layout(groups=[Group(filters=2, kernel=1)], directions=1), size=1, dimension=2).double()
    network.groups[0].weight[:, :2] = torch.tensor([[1.0, -1], [1, 1]])
    network.groups[0].bias[:] = torch.tensor([0.01, -0.5], dtype=torch.float64)
    network.mix[0], network.basis[0], network.centre[0] = torch.tensor(c), 0.5, constant / 2
    return network


@pytest.mark.parametrize(
    ("c", "constant", "leads", "by_lines", "by_intervals", "true"),
    [
        ((-3.0, 1.0), -0.4, (0.04647, 0.02294, -0.02412), 2.975, 2.231, 2.975),
        ((3.0, 1.0), -0.47, (0.03647, 0.01603, -0.01228), 3.078, 3.825, 5.1),
    ],
)
def test_the_worked_values(c, constant, leads, by_lines, by_intervals, true):
    network, lead = two_units(c, constant), 0.01 * c[0] + 0.5 * c[1] + constant
    tangent = Tangent(Weights(network), GREY)

    def left(steps, bound):
        return lead - bound(Box(tangent, steps / 255), network.mix).item()

    assert [left(steps, Box.by_lines) for steps in (1, 2, 4)] == pytest.approx(leads, abs=1e-5)
    assert brentq(left, 0.1, 8, (Box.by_lines,)) == pytest.approx(by_lines, abs=1e-3)
    assert brentq(left, 0.1, 8, (Box.by_intervals,)) == pytest.approx(by_intervals, abs=1e-3)
    proofs = Prover(as_student(network), Vectors(torch.tensor([[1.0, 0], [-1, 0]]))).at(GREY, None)
    assert 0.99 * max(by_lines, by_intervals) <= proofs.steps(0, 1) <= true


def test_the_radius_of_a_network_that_stays_linear_is_its_lead_over_its_gradient():
    proofs = Prover(as_student(two_units((0.0, 1.0), -0.4)), Vectors(torch.tensor([[1.0, 0], [-1, 0]]))).at(GREY, None)
    assert 0.99 * 0.1 / 2**0.5 <= proofs.radius(0, 1) < 0.1 / 2**0.5


def test_a_group_is_a_convolution_and_a_pooling():
    network = random_mlp(Layout(groups=[Group(filters=5, kernel=3, shrink=2, cells=2, patches=3)], directions=2), 26)
    images, (units,) = torch.rand(2, 3, 26, 26, generator=torch.Generator().manual_seed(0)), network.groups
    hidden = F.conv2d(F.avg_pool2d(images, 2), units.weight.view(5, 3, 3, 3), units.bias, stride=2).relu()
    torch.testing.assert_close(units(images), F.avg_pool2d(hidden, 3).permute(0, 2, 3, 1).flatten(1))


def as_matrices(network):
    """W₁, b₁, and the matrix from the hidden units to the directions, found by running the layers."""
    count = 3 * network.size**2
    pixels = torch.cat([torch.zeros(1, count), torch.eye(count)]).double().view(-1, 3, network.size, network.size)
    layers = [units.before_relu(pixels) for units in network.groups]
    z = torch.cat([layer.flatten(1) for layer in layers], dim=1)
    pools = [torch.eye(layer[0].numel()).view(-1, *layer.shape[1:]).mean(dim=2).flatten(1) for layer in layers]
    return (z[1:] - z[0]).T.numpy(), z[0].numpy(), (network.mix @ torch.block_diag(*pools).T.double()).numpy()


def least(first, bias, c, lower, upper):
    """min c·relu(W₁x + b₁) over a box. The unknowns are x, each unit's output y, and whether it is on."""
    (units, values), big = first.shape, np.abs(first).sum(axis=1).max() + np.abs(bias).max()
    one = np.eye(units)
    constraints = [
        LinearConstraint(np.hstack([-first, one, 0 * one]), lb=bias),  # y ≥ z
        LinearConstraint(np.hstack([-first, one, big * one]), ub=bias + big),  # y ≤ z where it is on
        LinearConstraint(np.hstack([0 * first, one, -big * one]), ub=0),  # y ≤ 0 where it is off
    ]
    bounds = Bounds(np.r_[lower, np.zeros(2 * units)], np.r_[upper, np.full(units, big), np.ones(units)])
    whole, cost = np.r_[np.zeros(values + units), np.ones(units)], np.r_[np.zeros(values), c, np.zeros(units)]
    return milp(cost, constraints=constraints, integrality=whole, bounds=bounds, options={"mip_rel_gap": 0}).fun


def falls(ball, differences):
    directions = differences @ ball.weights.network.basis
    pairs, ellipsoid = ball.tangent.pairs(differences), ball.ellipsoid()
    screen = (directions @ ellipsoid.axes).norm(dim=1) - directions @ ellipsoid.shift
    assert (screen >= ball.by_tangent(pairs) - 1e-12).all()
    return torch.stack([ball.by_tangent(pairs), ball.by_lines(pairs.c), ball.by_intervals(pairs.c), screen])


@pytest.mark.parametrize("seed", range(4))
def test_no_bound_is_below_the_true_fall_and_the_best_is_near_it(seed):
    rng, network = np.random.default_rng(seed), random_mlp(TINY, size=4, dimension=3, seed=seed).double()
    x = rng.uniform(-0.2, 1.2, 48).clip(0, 1)  # some values are black or white
    tangent, (first, bias, second) = Tangent(Weights(network), torch.tensor(x).view(3, 4, 4)), as_matrices(network)
    for epsilon, slack in ((1e-3, 1.1), (0.03, 2), (0.2, 3)):
        differences = torch.tensor(rng.normal(size=(2, 3)))
        directions = (differences @ network.basis).numpy()
        box = (x - epsilon).clip(0, 1), (x + epsilon).clip(0, 1)
        true = np.array([c @ (first @ x + bias).clip(0) - least(first, bias, c, *box) for c in directions @ second])
        bounds = falls(Box(tangent, epsilon), differences).numpy()
        assert (bounds >= true - 1e-6).all()
        assert (bounds.min(axis=0) <= slack * true + 1e-6).all()


@pytest.mark.parametrize("epsilon", [1e-4, 0.1, 1.0])
def test_no_descent_in_a_sphere_falls_further_than_a_bound(epsilon):
    generator, network = torch.Generator().manual_seed(1), random_mlp().double()
    x = torch.rand(3, 8, 8, generator=generator).double()
    differences = torch.randn(40, 24, generator=generator).double()
    delta, worst = torch.zeros(40, 3, 8, 8).double(), torch.zeros(40).double()
    for _ in range(20):
        fall = ((network(x[None]) - network(x + delta.requires_grad_())) * differences).sum(dim=1)
        worst, (gradient,) = torch.maximum(worst, fall.detach()), torch.autograd.grad(fall.sum(), delta)
        delta = epsilon * F.normalize(delta.detach() + epsilon * F.normalize(gradient, dim=(1, 2, 3)), dim=(1, 2, 3))
    bounds = falls(Sphere(Tangent(Weights(network), x), epsilon), differences)
    assert (bounds >= worst - 1e-12).all()
    if epsilon == 1e-4:
        torch.testing.assert_close(bounds[0], worst, rtol=0.01, atol=0)
