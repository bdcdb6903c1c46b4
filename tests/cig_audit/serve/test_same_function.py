"""Given the audit's own noise, a request computes the very embeddings that the audit's bounds were made from."""

import numpy as np
import pytest
import torch

from certify.noise import Stream
from certify.rankers import VectorRanker
from certify.samples import EmbeddingSamples
from cig_audit.audit.runner import audit
from cig_audit.settings.plans import run_plan
from cig_core.students import read_card
from tests.support.serving import audited, served_by
from tests.support.students import save_student, unfrozen, untrained_student_of
from tests.support.world import TOYS, save

TOY = f"{TOYS}:with_text"
FRONTS = {
    "stock resize and rounding": {"retriever": TOY, "pixels": "8bit", "background": "black"},
    "denoiser": {"retriever": TOY, "denoiser": f"{TOYS}:halving_denoiser", "resize": "linear"},
    "bf16": {"model": "demo", "precision": "bf16", "resize": "linear", "text_weight": 2},
    "student": {"retriever": TOY},
}


@pytest.mark.parametrize("front", FRONTS)
def test_a_request_computes_what_the_audit_sampled(world, rng, monkeypatch, front):
    save(rng.integers(256, size=(45, 70, 4)), upload := world.root / "wide.png")
    world.ask("q,wide.png,is red,item-03")
    flags = {"gallery": world.gallery, "queries": world.queries, "out": world.root / "run", "attack": "none"}
    flags |= FRONTS[front] | {"n": 16, "serve_samples": 16}
    if front == "student":
        flags["hardened"] = untrained_student_of(world.root / "student", retriever=TOY)
    drawn, draw_to = [], EmbeddingSamples.draw_to
    monkeypatch.setattr(EmbeddingSamples, "draw_to", lambda samples, n: drawn.append(samples) or draw_to(samples, n))
    audit(run_plan(None, flags).runs[0], report=False)
    samples, served = drawn[-1], served_by(world.root / "run")

    searched, search = [], VectorRanker.of_embeddings
    monkeypatch.setattr(VectorRanker, "of_embeddings", lambda s, h: searched.append((h, s.query.w)) or search(s, h))
    monkeypatch.setattr(Stream, "unpredictable", lambda: samples.front.stream(samples.x, "bound"))
    served.search(upload, "is red")
    ((h, w),) = searched
    assert (torch.equal(h, samples.h), torch.equal(w, samples.rankers["gallery"].query.w)) == (True, True)
    assert len(np.unique(h, axis=0)) == 16


def test_a_student_may_move_but_not_change(world):
    student = untrained_student_of(world.root / "student", retriever=TOY)
    run = audited(world, hardened=student)
    moved = student.rename(world.root / "moved")
    served = served_by(run, hardened=moved)
    assert served.guarantee.sigma == 0.1
    save_student(moved, unfrozen(), read_card(moved).teacher)
    with pytest.raises(ValueError, match="its student has changed"):
        served_by(run, hardened=moved)
    with pytest.raises(ValueError, match="has changed"):  # nor may one be added
        served_by(audited(world, out="plain"), hardened=moved)
