"""A run with an mlp student: the method `deterministic`, through every command."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cig_core.data.preprocessing import to_tensor
from cig_core.students.teacher import GalleryLooks
from tests.support.serving import audited, guard_file, served_by
from tests.support.students import reweigh, untrained_mlp_of, untrained_student_of
from tests.support.toys import Linear
from tests.support.world import TOYS, final, save, select

THREATS = "--threat pixels --threat upload --threat everyday --threat text --threat gallery"
ALL_PARTS = {"student": 0.5, "mean": 0.25, "thumbnail": 0.1, "edges": 0.02}


@pytest.mark.parametrize("weighing", [{}, ALL_PARTS])
def test_it_leads_the_run_and_no_threat_gets_inside_its_certificate(audit, cli, world, mlp, weighing):
    reweigh(mlp, **weighing)
    flags = "--k 1 --subset 2 --attack pgd --attack-steps 10 --attack-upload-steps 64 --attack-edits 1"
    content = audit("--hardened", mlp, flags, THREATS, retriever="with_text")
    rows = {row["query"]: row for row in content["certificates"]}
    assert {(row["method"], row["alpha"], row["n"], row["status"]) for row in rows.values()} == {
        ("deterministic", None, 0, "certified")
    }
    attacks = select(content["attacks"], retriever="served")
    assert len({each["threat"] for each in attacks}) == 5
    assert not any(each["contradicts"] for each in attacks)
    for win in select(attacks, threat="upload", variant="png"):
        assert 1 < rows[win["query"]]["upload_steps"] < win["steps"]
    for win in select(attacks, norm="l2", outcome="broken"):
        assert rows[win["query"]]["radius"] < win["breaking_radius"]
    run = world.root / "run"
    assert cli("gate", run, "--method deterministic --steps 1 --min-certified-recall 1").code == 0
    assert cli("gate", run, "--method deterministic --steps 64 --min-certified-recall 0.1").code == 1
    assert cli("verify", run, f"--retriever {TOYS}:with_text").code == 0


@pytest.mark.parametrize(("threat", "too_large"), [("upload", {"steps": 60.5}), ("pixels", {"rho": 3.0})])
@pytest.mark.parametrize("weighing", [{}, {"student": 0, "mean": 0, "thumbnail": 10}])
def test_a_single_loss_inside_a_certificate_contradicts_it(audit, mlp, inflate, threat, too_large, weighing):
    reweigh(mlp, **weighing)
    inflate("deterministic", lambda bound, proofs, claim: replace(bound(proofs, claim), **too_large))
    content = audit(
        "--hardened", mlp, f"--k 1 --subset 1 --attack pgd --threat {threat}", retriever="with_text", code=3
    )
    assert ["deterministic"] in [each["contradicts"] for each in content["attacks"]]


def test_each_planted_item_costs_one_place(audit, mlp):
    without = audit("--hardened", mlp, "--k 1 --k 3", retriever="with_text")
    planted = audit("--hardened", mlp, "--k 3 --planted 2", retriever="with_text", out="planted")
    assert [row["upload_steps"] for row in final(planted)] == [row["upload_steps"] for row in final(without, k=1)]


@pytest.mark.parametrize("weighing", [{}, ALL_PARTS])
def test_a_requests_proof_holds_at_the_corners_of_its_box(world, mlp, rng, weighing):
    served = served_by(audited(world, hardened=reweigh(mlp, **weighing), k=3, subset=1))
    upload = Image.open(world.root / "ref-7.png")
    answer = served.answer(upload, "never audited", exclude="item-02", certify=True)
    assert (answer.copies, answer.results[0].id, answer.results[0].steps >= 2) == (0, "item-07.png", True)
    for result in answer.results:
        for _ in range(10):
            corner = np.asarray(upload) + int(result.steps) * rng.choice([-1, 1], (8, 8, 3))
            moved = Image.fromarray(corner.clip(0, 255).astype(np.uint8))
            assert result.id in served.search(moved, "never audited", exclude="item-02")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--pixels 8bit", "leave out --pixels"), ("--offset text", "no --offset"), ("--sigma 0.1", "takes no noise")],
)
def test_what_the_bound_does_not_cover_is_refused(cli, world, mlp, flags, message):
    ran = cli("run", world.flags("with_text"), "--hardened", mlp, flags)
    assert (ran.code, message in ran.err) == (2, True), ran.err


def test_it_does_not_stand_in_for_a_composer_that_is_no_sum(cli, world):
    student = untrained_mlp_of(world.root / "student", model="demo")
    ran = cli("run", world.flags()[:6], "--model demo --composer inversion --attack none --hardened", student)
    assert (ran.code, "--guard FILE" in ran.err) == (2, True), ran.err


def test_a_guard_ranks_by_the_looks_and_a_planted_picture_has_them_too(audit, world, mlp):
    reweigh(mlp, student=0, mean=0, thumbnail=100)
    guard = guard_file(world, f"{TOYS}:with_text", mlp)
    content = audit("--guard", guard, "--keep 1 --k 2 --subset 1 --attack pgd --attack-steps 2 --threat gallery")
    (certificate,) = final(content)
    query, target = (
        np.float64(Image.open(world.root / name))
        for name in (f"ref-{certificate['query'][1]}.png", f"gallery/{certificate['target']}")
    )
    rivals = [np.float64(Image.open(file)) for file in world.gallery.iterdir() if file.name != certificate["target"]]
    exact = min(
        (np.sum((query - j) ** 2) - np.sum((query - target) ** 2)) / np.abs(2 * (target - j)).sum() for j in rivals
    )
    assert 0.98 * exact < certificate["upload_steps"] < exact
    assert [row["outcome"] for row in select(content["attacks"], retriever="served", goal="evict")] == ["broken"]


def test_the_looks_follow_the_catalogue_and_an_item_without_a_picture_is_left_out(world, mlp, rng):
    reweigh(mlp, student=0, mean=0, thumbnail=100)
    served, upload = served_by(audited(world, hardened=mlp, k=2, subset=1)), world.root / "new.png"
    save(rng.integers(256, size=(8, 8, 3)), upload)
    (world.gallery / "new.png").write_bytes(upload.read_bytes())
    (world.gallery / "broken.png").write_text("no picture")
    served.recheck()
    first, second = served.answer(upload, "a text", certify=True).results
    assert (first.id, first.steps >= 8, second.id != "broken.png") == ("new.png", True, True)


def test_looks_need_the_gallerys_pictures(cli, world, mlp):
    np.save(world.root / "index.npy", np.eye(12, 24, dtype=np.float32))
    (world.root / "ids.txt").write_text("\n".join(f"item-{i:02}" for i in range(12)))
    index = ["--index", world.root / "index.npy", "--ids", world.root / "ids.txt"]
    ran = cli("run", world.flags("with_text")[2:], index, "--hardened", reweigh(mlp, thumbnail=1))
    assert (ran.code, "how pictures look" in ran.err) == (2, True), ran.err


def test_a_student_that_ignores_the_picture_is_the_text_alone(audit, mlp):
    content = audit("--hardened", reweigh(mlp, student=0, mean=0), "--k 6 --attack pgd", retriever="with_text")
    found = {row["query"]: row["text_only_rank"] <= 6 for row in select(content["rankings"], retriever="plain")}
    assert {row["query"]: row["upload_steps"] == 255 for row in final(content)} == found
    assert content["provenance"]["student"]["ignores_picture"] and len(set(found.values())) == 2
    assert {row["outcome"] for row in select(content["attacks"], retriever="served")} == {"held", "already"}


def test_a_votes_weighing_changes_only_the_texts_vector(world):
    """With so little of the student, every copy ranks by the mean alone."""
    student = untrained_student_of(world.root / "student", retriever=f"{TOYS}:linear")
    mean = Linear().embed_gallery(to_tensor(Image.open(world.gallery / "item-09.png"))[None])[0]
    reweigh(student, student=1e-4, mean=1, mean_embedding=(mean / mean.norm()).tolist())
    served = served_by(audited(world, "linear", hardened=student, k=1, subset=1, serve_samples=16))
    assert {served.search(world.root / f"ref-{i}.png")[0] for i in range(3)} == {"item-09.png"}


def test_a_server_ranks_by_the_very_looks_that_were_audited(world, mlp, monkeypatch):
    run = audited(world, "with_text", hardened=reweigh(mlp, **ALL_PARTS), k=[1], subset=1)
    as_audited = served_by(run)._gallery.catalogue.looks
    exact = GalleryLooks.embed_gallery
    monkeypatch.setattr(GalleryLooks, "embed_gallery", lambda self, images: exact(self, images + 1e-5))
    assert np.array_equal(served_by(run)._gallery.catalogue.looks, as_audited)
    monkeypatch.setattr(GalleryLooks, "embed_gallery", lambda self, images: exact(self, 9 - images))
    with pytest.raises(ValueError, match="other vectors"):
        served_by(run)
