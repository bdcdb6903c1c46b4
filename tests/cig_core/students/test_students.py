"""A student's stored form, and the function that it is."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from certify.deterministic import Prover
from certify.rivals import Vectors
from cig_core.errors import InputError
from cig_core.students import CARD, WEIGHTS, load_student
from cig_core.students.weighing import item_columns
from tests.support.students import save_student, unfrozen
from tests.support.world import ROOT

CPU = torch.device("cpu")
VERSION_1 = ROOT / "tests" / "stored_students" / "v1"


@pytest.mark.parametrize("architecture", ["tiny", "resnet18"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bf16", 0.03)])
def test_a_stored_student_is_the_network_that_was_trained(tmp_path, architecture, precision, tolerance):
    network, images = unfrozen(architecture), torch.rand(3, 3, 16, 16)
    expected = network(images).detach()
    student = load_student(save_student(tmp_path, network, precision=precision), CPU)
    assert student.precision == precision
    assert student(images).dtype == torch.float32
    assert (student(images) - expected).norm() <= tolerance * expected.norm()


def test_rows_are_independent_in_any_thread_and_under_a_callers_autocast(tmp_path):
    student, images = load_student(save_student(tmp_path, unfrozen()), CPU), torch.rand(4, 3, 16, 16)
    with ThreadPoolExecutor(4) as pool:
        alone = torch.cat(list(pool.map(student, images[:, None])))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(student(images), alone)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_gradient_predicts_a_small_change(tmp_path, precision):
    student = load_student(save_student(tmp_path, unfrozen(), precision=precision), CPU)
    images = torch.rand(16, 3, 16, 16, requires_grad=True)
    (gradient,) = torch.autograd.grad(student(images)[:, 0].sum(), images)
    step = 0.1 * gradient / gradient.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    change = (student(images + step) - student(images - step))[:, 0].sum() / 2
    assert change.item() == pytest.approx((gradient * step).sum().item(), rel=0.35)


def test_a_student_of_format_1_gives_what_it_gave():
    student, recorded = load_student(VERSION_1, CPU), json.loads((VERSION_1 / "recorded.json").read_text())
    ramp = torch.linspace(-0.2, 1.2, 3 * 8 * 8).view(1, 3, 8, 8)
    torch.testing.assert_close(student(ramp)[0], torch.tensor(recorded["feature"]), atol=0.02, rtol=0)
    assert student.digest() == recorded["digest"]
    assert student.saw(Image.frombytes("RGB", (8, 8), bytes.fromhex(recorded["picture"])))
    assert not student.saw(Image.frombytes("RGB", (4, 16), bytes.fromhex(recorded["picture"])))


def test_a_student_of_format_3_scores_as_it_did():
    folder = VERSION_1.with_name("v3")
    student, recorded = load_student(folder, CPU), json.loads((folder / "recorded.json").read_text())
    pictures = (torch.arange(4 * 3 * 32 * 32).double() ** 2 / 7919).sin().view(4, 3, 32, 32) * 0.2 + 0.5
    gallery = Vectors(torch.eye(4)[:3].double()).with_looks(item_columns(student.looks(pictures[1:])))
    scores = Prover(student, gallery).scores(pictures[:1], student.fixed_part(torch.full((4,), 0.5)))
    assert scores[0].tolist() == pytest.approx(recorded["scores"], abs=1e-7)
    assert student.digest() == recorded["digest"]
    assert student.was_fitted_to(Image.new("RGB", (5, 5), (10, 20, 30)))


def _edited(**values):
    return lambda folder: (folder / CARD).write_text(json.dumps(json.loads((folder / CARD).read_text()) | values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / CARD).unlink(), "holds no student.json"),
        (lambda folder: (folder / CARD).write_text('{"format_version": 1'), "line 1: not valid JSON"),
        (lambda folder: (folder / CARD).write_text('{"format_version": 1,\n}'), "line 2: .*remove the comma"),
        (lambda folder: (folder / CARD).write_text("[1]"), "is damaged"),
        (lambda folder: (folder / WEIGHTS).unlink(), "cannot be read"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1] + b"x"), "is damaged"),
        (_edited(format_version=4, sigma="anything"), "has format 4.*upgrade"),
        (_edited(weighing={"thumbnail": 1}), "damaged: .*a voting student's weighing"),
        (_edited(weighing={"student": 0, "mean": 0}), "damaged: .*a voting student's weighing"),
        (_edited(architecture="vit"), 'no student called "vit"'),
        (_edited(sigma=-1), "damaged: sigma"),
        (_edited(sigma=None), "damaged: .*every other student a sigma"),
        (_edited(architecture="mlp"), "damaged: .*an mlp has a layout"),
        (_edited(dimension=5), "does not hold the network"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    folder = shutil.copytree(VERSION_1, tmp_path / "student")
    damage(folder)
    with pytest.raises(InputError, match=message):
        load_student(folder, CPU)
