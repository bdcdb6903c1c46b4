"""`cig-audit run` on the toy world."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from certify.noise import NoisyFront
from cig_audit.audit.job import offset_name
from cig_audit.store import read_run
from cig_core.batches import Batches
from cig_core.data.preprocessing import to_tensor
from tests.support import reference, toys
from tests.support.world import TOYS, final, radii, select

METHODS = ("quantile", "text-margin", "retrievalguard", "vote")


def pixels(path):
    return to_tensor(Image.open(path))


def test_every_row_equals_the_definition_on_the_same_noise(audit, world):
    content = audit("--sigma 0.1 --sigma 0.3 --k 1 --k 3 --n 500 --subset 1", retriever="with_text")
    (query,), toy = content["queries"], toys.WithText()
    x, target = pixels(world.root / query["reference"]), int(query["id"][1:])
    gallery = toy.embed_gallery(torch.stack([pixels(path) for path in sorted(world.gallery.iterdir())]))
    assert {row["n"] for row in content["certificates"]} == {10, 20, 50, 100, 200, 500}
    assert len(final(content)) == 2 * 2 * 5
    for row in select(content["certificates"], n=100) + final(content):
        smoothing = NoisyFront(row["sigma"], 0, Batches(1))
        h = toy.embed_gallery(smoothing.copies(x, smoothing.stream(x, "bound"), range(row["n"]))[0])
        w = toy.text_vector(query["text"]).double().numpy()
        expected = reference.radius(h, gallery, target, row["sigma"], row["k"], 0.001, w, row["method"])
        assert row["radius"] == pytest.approx(expected, abs=1e-5)
        assert (row["margin_lower"] > 0) == (row["status"] == "certified") == (expected > 0)
    assert all(radii(content, sigma=0.1, k=3))


def test_certified_and_breaking_radii_bracket_the_true_one(audit, world):
    """A linear embedding loses to a rival at a plane, and by symmetry so does its smoothed form."""
    content = audit("--sigma 0.2 --k 1 --n 2000 --attack minimal --subset 2")
    toy = toys.Linear()
    gallery = reference.unit(toy.embed_gallery(torch.stack([pixels(path) for path in sorted(world.gallery.iterdir())])))
    for query in content["queries"]:
        target, own = int(query["id"][1:]), {"query": query["id"]}
        directions = reference.unit(gallery[target] - np.delete(gallery, target, 0))
        truth = (directions @ toy.embed_gallery(pixels(world.root / query["reference"])[None])[0].numpy()).min()
        assert 0.5 * truth < radii(content, method="quantile", **own)[0]
        assert max(radii(content, **own)) < truth
        (plain,), (smoothed,) = (
            select(content["attacks"], retriever=r, norm="l2", **own) for r in ("plain", "smoothed")
        )
        assert truth <= plain["breaking_radius"] < 1.15 * truth
        assert truth <= smoothed["breaking_radius"] < 1.3 * truth
        saved = np.load(world.root / "run" / plain["file"]) - pixels(world.root / query["reference"]).numpy()
        assert np.linalg.norm(saved) == pytest.approx(plain["breaking_radius"], rel=1e-5)
        assert isinstance(plain["survives_8bit"], bool)


def test_batch_size_gallery_order_and_other_queries_change_nothing(audit, world):
    before = radii(audit(retriever="with_text"), query="q2")
    for path in list(world.gallery.iterdir()):
        path.rename(path.with_name(f"{99 - int(path.stem[5:])}.png"))
    world.ask("other,ref-2.png,text 2,97")
    assert radii(audit("--batch-size 7", retriever="with_text", out="again")) == pytest.approx(before, abs=1e-5)
    assert radii(audit("--seed 1", retriever="with_text", out="seeded")) != pytest.approx(before, abs=1e-5)


def test_one_target_several_or_none(audit, world):
    world.ask(
        "one,ref-0.png,,item-00", "several,ref-0.png,,item-07|item-00", "none,ref-0.png,,", "wrong,ref-0.png,,item-07"
    )
    content = audit("--k 1")
    rows = {row["query"]: row for row in final(content, method="quantile")}
    assert {rows[name]["target"] for name in ("one", "several", "none")} == {"item-00.png"}
    assert rows["several"]["radius"] >= rows["one"]["radius"] == rows["none"]["radius"] > 0
    assert rows["wrong"]["status"] == "miss"
    page = (world.root / "run" / "report.html").read_text()
    assert "Certified stability" in page
    assert "Certified recall" in page


def test_the_reference_is_left_out_unless_kept(audit, world):
    shutil.copy(world.root / "ref-0.png", world.gallery / "self.png")
    world.ask("by-id,self,,item-00", "by-path,gallery/self.png,,item-00")
    assert [row["rank"] for row in select(audit()["rankings"], retriever="plain")] == [1, 1]
    assert [row["rank"] for row in select(audit("--keep-reference", out="kept")["rankings"], retriever="plain")] == [
        2,
        2,
    ]
    assert "takes part in its own ranking" in (world.root / "kept" / "report.html").read_text()


def test_excluded_items_are_no_rivals_and_radii_are_capped(audit, world):
    others = "|".join(f"item-{i:02}" for i in range(2, 12))
    world.ask(f"q,ref-5.png,,item-00,{others}", header="id,reference,text,target,exclude")
    content = audit("--k 2 --attack pgd")
    assert [radii(content, method=name) for name in METHODS] == [[pytest.approx(192**0.5)]] * 4
    assert {attack["outcome"] for attack in content["attacks"]} == {"held"}


def test_a_duplicate_is_pointed_out_and_ties(cli, world):
    shutil.copy(world.gallery / "item-00.png", world.gallery / "twin.png")
    assert "item-00.png = twin.png" in cli("run", world.flags(), "--k 1 --k 2").err
    assert {row["status"] for row in final(world.results(), query="q0", k=1)} == {"miss"}
    assert radii(world.results(), query="q0", k=2, method="quantile")[0] > 0


def test_offsets(audit, world):
    world.ask("a,ref-0.png,same,item-00", "b,ref-1.png,same,item-01", "c,ref-0.png,other,item-00")
    content = audit("--offset none --offset text --offset query --offset-steps 20", retriever="with_text")
    assert all(row["conditional"] == (row["offset"] == "query") for row in content["certificates"])
    assert len({tuple(radii(content, offset=mode)) for mode in ("none", "text", "query")}) == 3
    run = read_run(world.root / "run")
    text, query = (
        [np.load(io.BytesIO(run.blob(offset_name(i, 0.25, m)))) for i in range(3)] for m in ("text", "query")
    )
    assert np.array_equal(text[0], text[1])  # another reference, the same text
    assert not np.allclose(text[0], text[2])
    assert not np.allclose(query[0], query[1])


def test_a_recomputed_offset_is_attacked_but_contradicts_nothing(audit):
    flags = "--offset query --offset-steps 3 --attack minimal --attack-steps 3 --k 1 --subset 1"
    (live,) = select(audit(flags, retriever="with_text")["attacks"], goal="live-offset")
    assert (live["outcome"], live["conditional"], live["contradicts"]) == ("broken", True, [])


def test_a_targeted_attack_promotes_the_item(audit):
    content = audit("--attack pgd --promote item-09 --k 1 --subset 1 --attack-radius 2")
    assert [attack["top_after"][0] for attack in select(content["attacks"], goal="promote")] == ["item-09.png"] * 2


def test_a_contradiction_tops_the_report_and_exits_3(audit, cli, world, inflate):
    inflate("quantile")
    inflate("vote")
    content = audit("--attack pgd --k 1 --subset 1 --n 2000", code=3)
    (attack,) = select(content["attacks"], retriever="smoothed")
    assert {"quantile", "vote"} <= set(attack["contradicts"])
    page = (world.root / "run" / "report.html").read_text()
    assert page.index("CONTRADICTION") < page.index("<h1>")
    assert cli("gate", world.root / "run", "--radius 0 --min-certified-recall 0").code == 3
    assert cli("report", world.root / "run").code == 3


@pytest.mark.parametrize("retriever", ["flat_gradient", "nan_gradient"])
def test_a_useless_gradient_is_never_robustness(cli, world, retriever):
    ran = cli("run", world.flags(retriever), "--attack pgd --attack-radius 0.1 --k 1 --subset 2 --attack-steps 2")
    assert "gradient is zero or NaN" in ran.err
    assert "The plain retriever was not put to the test" in ran.out and "broke" not in ran.out
    assert "met a zero or NaN gradient" in (world.root / "run" / "report.html").read_text()
    assert {attack["outcome"] for attack in world.results()["attacks"]} == {"no-gradient"}
    assert "0 of 2" in cli("gate", world.root / "run", "--radius 0.1 --min-attacked-recall 0.5").out


def test_a_black_box_is_certified_and_the_report_says_what_could_not_run(audit, cli, world):
    content = audit("--attack pgd --k 1", retriever="black_box")
    assert radii(content) == pytest.approx(radii(audit("--k 1", out="white")), abs=1e-6)
    assert {attack["outcome"] for attack in content["attacks"]} == {"not-run"}
    assert "could not run: the retriever has no gradients" in (world.root / "run" / "report.html").read_text()
    assert cli("gate", world.root / "run", "--radius 0.1 --min-attacked-recall 0").code == 1
    attacks = audit("--attack minimal --k 1 --subset 1 --attack-steps 4", retriever="black_box", out="free")["attacks"]
    assert {attack["outcome"] for attack in select(attacks, norm="l2")} == {"broken"}


def test_a_ranking_service_gets_the_same_votes(audit, world, monkeypatch):
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    shutil.copy(world.gallery / "item-03.png", world.gallery / "twin.png")
    rows = (
        "a,ref-0.png,,item-00",
        "b,ref-1.png,,item-05|item-01",
        "c,item-02,,item-04",
        "d,ref-3.png,,item-03",
        "e,ref-4.png,,",
    )
    world.ask(*rows)
    content = audit("--sigma 0.4 --attack minimal --attack-queries 1 --attack-steps 4", retriever="ranker")
    embedded = final(audit("--sigma 0.4", out="embedded"))
    assert final(content) == [row for row in embedded if row["method"] in ("vote", "served")]
    assert {attack["outcome"] for attack in select(content["attacks"], retriever="smoothed")} == {"not-run"}
    assert {attack["outcome"] for attack in select(content["attacks"], retriever="plain", k=1)} <= {"broken", "already"}


def test_a_failed_query_is_not_certified_and_is_tried_again(audit, cli, world, monkeypatch):
    content = audit("--k 5", retriever="nan_for_one", code=3)
    assert "NaN" in select(content["queries"], id="q1")[0]["error"]
    assert not select(content["certificates"], query="q1")
    ran = cli("gate", world.root / "run", "--method quantile --radius 0.01 --min-certified-recall 0.8")
    assert (ran.code, "3 of 4" in ran.out) == (1, True)
    monkeypatch.setenv("TOY_NAN", "none")
    assert audit("--k 5", retriever="nan_for_one")["complete"]


def test_a_random_retriever_is_repeatable(audit):
    assert radii(audit(retriever="random_h")) == radii(
        audit("--attack pgd --attack-steps 1", retriever="random_h", out="again")
    )


def test_a_retriever_that_works_in_place_does_not_change_the_image(audit):
    first, second = (audit("--attack pgd --subset 1", retriever=name, out=name) for name in ("in_place", "linear"))
    assert (first["certificates"], first["attacks"]) == (second["certificates"], second["attacks"])


def test_a_denoiser_is_inside_h_and_not_in_front_of_the_plain_retriever(audit):
    content = audit("--k 1 --denoiser", [f"{TOYS}:negating_denoiser"])
    assert {row["status"] for row in final(content)} == {"miss"}
    assert {row["rank"] for row in select(content["rankings"], retriever="plain")} == {1}
    scaled = audit("--k 1 --denoiser", [f"{TOYS}:halving_denoiser"], out="scaled")  # scale does not change a direction
    assert radii(scaled) == pytest.approx(radii(audit("--k 1", out="bare")), abs=1e-5)


def test_stopping_early(audit, cli, world):
    content = audit("--k 5 --n 10000 --sigma 0.1 --stop-at-radius 0.05")
    assert {row["n"] for row in final(content)} == {128}
    assert min(radii(content, method="quantile")) >= 0.05
    assert radii(content, method="vote")[0] == pytest.approx(0.1 * stats.norm.ppf((0.001 / 9) ** (1 / 128)))
    assert cli("gate", world.root / "run", "--method quantile --radius 0.05 --min-certified-recall 1").code == 0
    assert cli("gate", world.root / "run", "--method quantile --radius 0.051 --min-certified-recall 0").code == 2
    page = (world.root / "run" / "report.html").read_text()
    assert "says nothing about radii above 0.05" in page
    assert "Mean radius" not in page


def test_a_dry_run_writes_nothing(cli, world):
    ran = cli("run", world.flags(), "--dry-run --sigma 0.1 --sigma 0.5 --n 1000")
    assert "Expected duration" in ran.out
    assert "smoothed, σ = 0.1: 100% at K = 1" in ran.out
    assert f"vote {int(500 * stats.norm.ppf(0.001 ** (1 / 1000)) / 10) / 100}" in ran.out
    assert not (world.root / "run").exists()


def test_the_cache_notices_other_preprocessing(audit, monkeypatch):
    for flip in ("no", "yes"):
        monkeypatch.setenv("TOY_FLIP", flip)
        assert radii(audit(retriever="flippable", out=flip)) == radii(
            audit("--no-cache", retriever="flippable", out=f"fresh-{flip}")
        )


def test_only_new_images_are_embedded(audit, world, monkeypatch):
    log = world.root / "log"
    monkeypatch.setenv("TOY_LOG", str(log))
    monkeypatch.setenv("CIG_AUDIT_CACHE", str(world.root / "cache"))

    def embedded(*flags, out):
        log.write_text("")
        audit(*flags, retriever="counting", out=out)
        return sum(map(int, log.read_text().split()))

    first, second = embedded(out="a"), embedded(out="b")
    shutil.copy(world.root / "ref-11.png", world.gallery)
    assert (first - second, embedded(out="c") - second) == (12, 1)


@pytest.mark.parametrize(
    ("retriever", "flags", "message"),
    [
        ("batch_dependent", "", "depends on the other images in its batch"),
        ("shared_randomness", "", "share their randomness"),
        ("own_shared_randomness", "", "share their randomness"),
        ("reseeding", "", "its place in the batch"),
        ("training_mode", "", "Dropout layer in training mode"),
        ("wrong_shape", "", "returned shape (1, 1, 24)"),
        ("wrong_dimension", "", "dimension 5, but the gallery's have 24"),
        ("always_nan", "", "NaN"),
        ("normalising_preprocess", "", "values in [0, 1]"),
        ("lineer", "", 'did you mean "linear"'),
        ("absent.py:make", "", "no such file"),
        ("linear", "--n 9", "too small to certify anything"),
        ("linear", "--sigma 25", "did you mean 0.098"),
        ("linear", "--sigma nan", "sigma"),
        ("linear", "--alpha 1", "alpha"),
        ("linear", "--offset text", "needs a guide"),
        ("linear", "--composer sum", "does its own composing"),
        ("linear", "--device cuda:7", "GPUs"),
    ],
)
def test_checks_before_the_first_sample(cli, world, retriever, flags, message):
    ran = cli("run", world.flags(retriever), flags)
    assert (ran.code, message in ran.err) == (2, True), ran.err
    assert not (world.root / "run" / "run.sqlite").exists()
