"""`cig-audit run --hardened`."""

import shutil

import pytest
from PIL import Image

from cig_audit.pipeline.plain import PlainSearch
from cig_core.demo import FILES
from tests.support.students import untrained_student_of
from tests.support.world import TOYS, final, results, select


@pytest.fixture(scope="module")
def demo_student(tmp_path_factory):
    return untrained_student_of(tmp_path_factory.mktemp("student"), model="demo")


@pytest.mark.parametrize("composer", ["image", "sum", "inversion", "cig"])
def test_each_composer_is_certified_in_steps_beside_its_plain_retriever(cli, tmp_path, demo_student, composer):
    (gallery := tmp_path / "gallery").mkdir()
    for name in ("boot-red-plain", "boot-blue-plain", "bag-red-plain", "tee-green-ribbed"):
        shutil.copy(FILES / "gallery" / f"{name}.png", gallery)
    rows = [f"{name},boot-blue-plain,is red,{name}" for name in ("boot-red-plain", "bag-red-plain", "tee-green-ribbed")]
    (tmp_path / "queries.csv").write_text("\n".join(["id,reference,text,target", *rows]))
    data = ["--model", "demo", "--composer", composer, "--gallery", gallery, "--queries", tmp_path / "queries.csv"]
    small = "--n 8 --alpha 0.4 --k 1 --serve-samples 1 --beta 0.99 --attack none"
    ran = cli("run", data, small, "--hardened", demo_student, "--out", tmp_path / "run")
    assert ran.code == 0, ran.err
    content = results(tmp_path / "run")
    # An untrained student favours some item, and each of the three is one query's target.
    served = max(final(content, method="served"), key=lambda row: row["radius"])
    assert (served["status"], served["conditional"]) == ("certified", False)
    assert served["upload_steps"] == pytest.approx(255 * served["radius"] / (3 * 16 * 16) ** 0.5, rel=1e-6)
    assert len(select(content["rankings"], retriever="plain")) == 3


def test_a_query_that_the_student_learnt_from_is_flagged_under_any_name(cli, world):
    (photos := world.root / "photos").mkdir()
    for i in (0, 5, 6, 7):
        Image.open(world.root / f"ref-{i}.png").save(photos / f"{i}.bmp")
    teacher = ["--retriever", f"{TOYS}:linear", "--gallery", world.gallery, "--images", photos]
    ran = cli("harden", teacher, "--student tiny --student-size 8 --steps 1 --out", world.root / "student")
    assert ran.code == 0, ran.err
    world.ask(*(f"q{i},ref-{i}.png,text,item-{i:02}" for i in range(8)))
    ran = cli("run", world.flags(), "--n 30 --hardened", world.root / "student")
    assert ran.code == 0, ran.err
    flagged = {query["id"] for query in world.results()["queries"] if query["trained_on"]}
    assert len(flagged) == 3  # the fourth was held out
    assert flagged < {"q0", "q5", "q6", "q7"}
    assert "trained on the pictures of 3 queries" in (world.root / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "another teacher"), ("--sigma 0.5", "trained for σ = 0.1"), ("--resize stock", "leave out --resize")],
)
def test_a_student_is_not_put_to_another_use(cli, world, demo_student, flags, message):
    ran = cli("run", world.flags(), "--hardened", demo_student, flags)
    assert ran.code == 2
    assert message in ran.err


def test_the_headline_calls_a_conditional_proof_conditional(cli, world):
    student = untrained_student_of(world.root / "student", retriever=f"{TOYS}:with_text")
    ran = cli("run", world.flags("with_text"), "--hardened", student, "--offset query --offset-steps 2 --k 11")
    assert "conditional) is certified against" in ran.out


@pytest.mark.parametrize("composer", ["sum", "text"])
def test_a_reference_in_the_gallery_is_not_embedded_again_and_ranks_as_if_it_were(cli, world, monkeypatch, composer):
    shutil.copy(world.gallery / "item-03.png", world.root / "outside.png")
    world.ask("inside,item-03,is red,item-01", "outside,outside.png,is red,item-01")
    embedded, image_part = [], PlainSearch.image_part
    monkeypatch.setattr(PlainSearch, "image_part", lambda *given: embedded.append(1) or image_part(*given))
    ran = cli("run", world.flags()[:6], f"--model demo --composer {composer} --keep-reference --n 10 --attack none")
    assert ran.code == 0, ran.err
    first, second = ((row["rank"], row["top"]) for row in select(world.results()["rankings"], retriever="plain"))
    assert (first, len(embedded)) == (second, 1 if composer == "sum" else 2)
