"""A student inside each composer. The stand-in student is the teacher behind a mirror, so the right answer is known:
the original retriever's, for the mirrored picture."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.retriever import Request
from cig_core.spec import ModelSpec
from cig_core.students.teacher import Hardened
from tests.support.world import TOYS


@cache
def model_of(**settings):
    return load_model(ModelSpec(model="demo", device="cpu", **settings))


def enlarged_mirror(images):
    return images.flip(-1).repeat_interleave(2, dim=-1).repeat_interleave(2, dim=-2)


class StandIn:
    def __init__(self, model):
        teacher = model.teacher()
        self.features, self.teacher, self.size = teacher.features, teacher.fingerprint, model.image_size // 2
        self.card = SimpleNamespace(teacher=self.teacher, teacher_name="demo", teacher_answers=None)

    def __call__(self, images):
        return self.features(enlarged_mirror(images))

    def digest(self):
        return "stand-in"


@pytest.mark.parametrize(
    "settings",
    [
        {"composer": "image"},
        {"composer": "sum", "text_weight": 2},
        {"composer": "inversion"},
        {"composer": "cig", "fusion": "text"},
        {"composer": "cig", "fusion": "token"},
        {"composer": "cig", "fusion": "image", "base": "sum"},
        {"retriever": f"{TOYS}:with_text"},
    ],
    ids=str,
)
@torch.no_grad()
def test_the_student_reads_the_query_and_nothing_else(settings):
    model = model_of(**settings)
    small = torch.rand(2, 3, model.image_size // 2, model.image_size // 2)
    large = enlarged_mirror(small)
    expected = model.bind(Request(("is red",), large[0])).vectors(large)
    as_items = model.embed_gallery(large)

    with_student = Hardened(model, StandIn(model))
    assert with_student.image_size == small.shape[-1]
    torch.testing.assert_close(with_student.bind(Request(("is red",), small[0])).vectors(small), expected)
    assert torch.equal(model.embed_gallery(large), as_items)
    assert with_student.weights_digest() != model.weights_digest()
    assert torch.equal(model.bind(Request(("is red",), large[0])).vectors(large), expected)  # it is left as it was


@pytest.mark.parametrize(("composer", "thread_safe"), [(None, True), ("cig", False)])
def test_a_plugin_that_still_reads_the_pseudo_target_runs_in_one_thread(composer, thread_safe):
    model = model_of(retriever=f"{TOYS}:with_text", composer=composer)
    assert Hardened(model, StandIn(model)).thread_safe == thread_safe


def test_one_student_serves_every_composer_and_precision():
    others = [{"composer": "sum", "text_weight": 2}, {"composer": "inversion"}, {"precision": "bf16"}]
    assert {model_of(**each).teacher().fingerprint for each in others} == {StandIn(model_of(composer="image")).teacher}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retriever": f"{TOYS}:linear"}, "another teacher"),
        ({"composer": "text"}, "ignores the picture"),
        ({"composer": "cig-frozen"}, "outside the noise"),
        ({"retriever": f"{TOYS}:text_inside"}, "toys.py:text_inside cannot be hardened.*depends on the text"),
        ({"retriever": f"{TOYS}:ranker"}, "no image embedding"),
    ],
)
def test_what_cannot_be_hardened_is_refused(settings, message, world, monkeypatch):
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    with pytest.raises(InputError, match=message):
        Hardened(model_of(**settings), StandIn(model_of(composer="image")))
