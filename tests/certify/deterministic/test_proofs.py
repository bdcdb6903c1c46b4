"""No picture inside a certified ball loses the target, through the resize and the search that serve."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from certify.deterministic import LADDER, Prover
from certify.deterministic.bounds import Box, Sphere, Tangent, Weights
from certify.rivals import Vectors
from cig_core.data.preprocessing import LinearResize, Preprocessing
from cig_core.errors import QueryError
from cig_core.students import load_student
from cig_core.students.mlp import Group, Layout, Mlp
from tests.support.students import as_student, random_mlp, save_mlp

RESIZE = LinearResize(Preprocessing(16), 8)
GREY = torch.full((3, 1, 1), 0.5)


def world(seed, items=60):
    rng = np.random.default_rng(seed)
    upload = rng.integers(-60, 316, (5, 7, 3)).clip(0, 255).repeat(4, axis=0).repeat(3, axis=1)
    student = as_student(random_mlp(seed=seed))
    gallery = torch.tensor(rng.normal(size=(items, 24)) * rng.uniform(0.5, 2, (items, 1))).float()
    return upload, student, Prover(student, Vectors(gallery)), torch.tensor(rng.normal(0, 0.2, 24)).float()


def resized(upload):
    return RESIZE(Image.fromarray(upload.astype(np.uint8)))


def attacks(student, upload, steps, differences):
    """For each rival, every corner of the box that a descent on the lead over it visits."""
    rows, columns = RESIZE.matrices(upload.shape[1], upload.shape[0])
    start = torch.tensor(upload).permute(2, 0, 1).double()
    changed = start.expand(len(differences), -1, -1, -1).clone()
    for step in (steps, steps, 1, 1):
        lead = (student(rows @ changed.requires_grad_() @ columns.T / 255) * differences).sum()
        changed = changed.detach() - step * torch.autograd.grad(lead, changed)[0].sign()
        changed = changed.clamp(start - steps, start + steps).clamp(0, 255)
        yield from changed.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("seed", range(4))
def test_no_upload_within_the_certified_steps_loses_the_target(seed):
    upload, student, prover, w = world(seed)
    order = prover.scores(resized(upload)[None], w)[0].argsort(descending=True).tolist()
    proofs, rng, tried = prover.at(resized(upload), w), np.random.default_rng(seed), 0
    for target, places in ((order[0], 1), (order[1], 3), (order[2], 6)):
        if not (steps := int(proofs.steps(target, places))):
            continue
        rivals = [row for row in order[:8] if row != target]
        corners = (upload + steps * rng.choice([-1, 1], (8, *upload.shape))).clip(0, 255)
        found = attacks(student, upload, steps, prover.vectors.unit([target]) - prover.vectors.unit(rivals))
        scores = prover.scores(torch.stack([resized(each) for each in (*corners, *found)]), w)
        assert (scores >= scores[:, [target]]).sum(dim=1).max() <= places
        tried += 1
    assert tried


@pytest.mark.parametrize("seed", range(4))
def test_the_search_agrees_with_a_test_of_every_rival(seed):
    """Most rivals are only screened. Here the nearest by score are harmless, since they lie next to the target."""
    upload, student, prover, w = world(seed, items=400)
    x = resized(upload)
    target = int(prover.scores(x[None], w).argmax())
    away = F.normalize(prover.queries(x[None], w)) * torch.linspace(0.01, 0.05, 30)[:, None]
    vectors = Vectors(torch.cat([prover.vectors.raw, (prover.vectors.unit([target]) - away).float()]))
    prover, tangent = Prover(student, vectors), Tangent(Weights(student.network), x.double())
    differences = vectors.unit([target]) - vectors.unit(np.delete(np.arange(len(vectors)), target))
    leads, pairs = differences @ prover.queries(x[None], w)[0], tangent.pairs(differences)

    def uncleared(ball):
        return int((leads <= torch.minimum(ball.by_tangent(pairs), ball.by_relaxation(pairs.c))).sum())

    proofs = prover.at(x, w)
    for places in (1, 4, 50):
        steps, radius = proofs.steps(target, places), proofs.radius(target, places)
        assert uncleared(Box(tangent, steps / 255)) < places <= uncleared(Box(tangent, 1.02 * steps / 255))
        assert uncleared(Sphere(tangent, radius)) < places <= uncleared(Sphere(tangent, 1.02 * radius))


@pytest.mark.parametrize("seed", range(3))
def test_the_ladder_stays_just_below_the_search(seed):
    upload, _, prover, w = world(seed, items=200)
    rows = prover.scores(resized(upload)[None], w)[0].topk(7).indices.tolist()
    proofs = prover.at(resized(upload), w)
    ladder, searched = proofs.steps_on_ladder(rows, 5), [proofs.steps(row, 5) for row in rows]
    assert ladder[0] > 0 and ladder[5:] == [0, 0] and set(ladder) <= {0, *LADDER}
    for rung, steps in zip(ladder, searched, strict=True):
        assert min(steps / 3, LADDER[-1]) - LADDER[0] <= rung <= steps


def on_a_line(gallery, constant=0.0, images=None):
    """h = (red + constant, 1, 0), with nothing to relax."""
    network = Mlp(Layout(groups=[Group(filters=1, kernel=1)], directions=1), size=1, dimension=3).double()
    network.groups[0].weight[0, 0] = network.groups[0].bias[0] = network.mix[0] = network.basis[0] = 1
    network.centre[:2] = torch.tensor([constant - 1, 1], dtype=torch.float64)
    return Prover(as_student(network), Vectors(torch.tensor(gallery, dtype=torch.float64), images))


@pytest.mark.parametrize("level", [3, 100, 128, 201, 254])
@pytest.mark.parametrize("lead", [-1e-8, 0, 1e-15, 1e-12, 1e-9, 1e-8])
def test_a_step_that_ends_on_a_tie_is_not_certified(level, lead):
    """Whether the target wins one step down is for float32's rounding of the pixel to decide."""
    prover = on_a_line([[1, 0, 0], [-1, 0, 0]], constant=lead - (level - 1) / 255)
    proofs = prover.at(LinearResize(Preprocessing(8), 1)(Image.new("RGB", (9, 7), (level, 0, 0))), None)
    assert 0.98 < proofs.steps(0, 1) < 1
    assert proofs.steps_on_ladder([0], 1) == [0.5]
    assert 0.98 / 255 < proofs.radius(0, 1) < 1 / 255


def test_a_lead_within_the_rounding_error_is_a_tie_even_where_the_picture_plays_no_part():
    prover = on_a_line([[0, 1, 1], [0, 1, -1]])
    assert prover.at(GREY, torch.tensor([0, 0, 1e-15], dtype=torch.float64)).steps(0, 1) == 0
    assert prover.at(GREY, torch.tensor([0, 0, 1e-3])).steps(0, 1) == 255


@pytest.mark.parametrize(
    ("twin", "images"), [([1, 0, 0], None), ([1, -9e-5, 0], None), ([1, -1, 0], ["same", "same", "other"])]
)
def test_a_copy_or_a_near_duplicate_is_ahead_of_the_target(twin, images):
    proofs = on_a_line([[1, 0, 0], twin, [-1, 0, 0]], -0.4, images).at(GREY, None)
    assert (proofs.rank(0), proofs.steps(0, 1), proofs.radius(0, 1), proofs.steps_on_ladder([0], 1)) == (2, 0, 0, [0])
    assert 25.2 < proofs.steps(0, 2) == proofs.steps(0, 1, ignored=[1]) < 25.5


def test_every_candidate_is_a_rival_and_nothing_else_is():
    """At a red of 0.5, row 1 is far behind and passes first, at 0.4. Row 2 is close behind, and never passes."""
    prover = on_a_line([[1, 0, 0], [-1, 0, 0], [1, -0.01, 0]], constant=-0.4)
    assert 25.2 < prover.at(GREY, None).steps(0, 1) < 25.5
    assert prover.at(GREY, None).steps(0, 2) == prover.at(GREY, None, np.array([0, 2])).steps(0, 1) == 255
    assert prover.at(GREY, None, np.array([0])).radius(0, 1) == 3**0.5
    assert prover.at(GREY, None, np.array([1, 2])).steps(0, 3) == prover.at(GREY, None).steps(0, 0) == 0


def test_an_input_that_is_no_picture_is_an_error():
    prover = on_a_line([[1, 0, 0], [-1, 0, 0]])
    for x, w in ((GREY * np.nan, None), (GREY, torch.full((3,), np.inf))):
        with pytest.raises(QueryError, match="NaN or infinite"):
            prover.at(x, w)
    with pytest.raises(ValueError, match="must lie in"):
        prover.at(GREY + 1, None)


def test_a_stored_student_scores_by_its_output_as_it_stands(tmp_path):
    upload, _, prover, w = world(0)
    student, x = load_student(save_mlp(tmp_path, random_mlp()), torch.device("cpu")), resized(upload)[None]
    assert student.bounded and student.sigma is None
    expected = (random_mlp()(x) + w) @ F.normalize(prover.vectors.raw).T
    torch.testing.assert_close(Prover(student, prover.vectors).scores(x, w).float(), expected)
