"""The pieces of a student's training that have a known answer."""

import torch

from certify.deterministic.bounds import Box, Tangent, Weights
from cig_core.students.examples import orthogonalised, variation_among, views
from cig_core.students.mlp_training import interval_widths
from cig_core.students.voting_training import StudentLoss, cluster_means
from tests.support.students import random_mlp, unfrozen


def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values():
    for matrix in (torch.randn(8, 30), torch.randn(30, 8)):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        between = left.T @ orthogonalised(matrix) @ right.T
        torch.testing.assert_close(between, between.diag().diag(), atol=1e-3, rtol=0)
        assert 0.6 < between.diag().min() <= between.diag().max() < 1.25


def test_cluster_means():
    points = torch.tensor([[0.0], [1.0], [2.0], [10.0], [12.0]])
    assert cluster_means(points, 2).tolist() == [[1.0], [11.0]]
    assert torch.equal(cluster_means(points, 9), points)


def test_views_differ_and_keep_the_colour(rng):
    orange = torch.tensor([200, 120, 40], dtype=torch.uint8).view(1, 3, 1, 1).expand(200, 3, 16, 16)
    seen = views(orange, 8, 1.0, rng)
    assert seen.shape == (200, 3, 8, 8)
    assert 0 <= seen.min() <= seen.max() <= 1
    assert (seen.diff(dim=1) < 0).all()  # red over green over blue
    assert len(seen[:, 1].mean(dim=(1, 2)).unique()) == 200


def test_views_of_no_strength_are_the_picture_or_its_mirror(rng):
    pixels = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    small = torch.nn.functional.avg_pool2d(pixels / 255, 2)[0]
    seen = views(pixels.expand(20, -1, -1, -1), 8, 0.0, rng)
    same, mirrored = (sum(each.allclose(view, atol=1e-5) for each in seen) for view in (small, small.flip(-1)))
    assert same + mirrored == 20
    assert 0 < same < 20


def test_codes_steady_an_answer_only_where_each_stands_for_several_pictures():
    centre, kinds = torch.eye(8)[0], torch.eye(8)[1:3]
    features = centre + kinds.repeat(512, 1)
    network, images = unfrozen(dimension=8), torch.rand(16, 3, 8, 8)
    StudentLoss(network, features[:-2], kinds)
    assert network.codes is None
    estimates = network(images)
    StudentLoss(network, features, kinds)
    answers = network(images)
    torch.testing.assert_close(answers.norm(dim=1), estimates.norm(dim=1))
    # The pictures differ only along kinds[0] - kinds[1], so that is where the answers gather.
    along = [(each @ (kinds[0] - kinds[1])).abs() / each[:, 3:].norm(dim=1) for each in (estimates, answers)]
    assert (along[1] > along[0]).all()


def test_the_penalty_is_half_the_width_of_the_certificates_intervals():
    network, generator = random_mlp().double(), torch.Generator().manual_seed(0)
    x, c = (torch.rand(shape, generator=generator).double() for shape in ((3, 8, 8), (1, network.mix.shape[1])))
    x, c = 0.1 + 0.8 * x, c - 0.5
    both_ways = Box(Tangent(Weights(network), x), 0.02).by_intervals(torch.cat([c, -c]))
    torch.testing.assert_close(c[0].abs() @ interval_widths(network, x[None], 0.02)[0], both_ways.mean())


def test_pictures_that_are_framed_alike_get_milder_views_than_snapshots():
    snapshots = torch.randint(256, (200, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    centred, facing_left = torch.full_like(snapshots, 255), torch.full_like(snapshots, 255)
    centred[..., 4:12], facing_left[..., :8] = snapshots[..., 4:12], snapshots[..., :8]
    assert list(map(variation_among, (snapshots, centred, facing_left))) == [(0.7, True), (0.2, True), (0.2, False)]
