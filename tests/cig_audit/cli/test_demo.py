"""The shipped demo model, and the commands that run the plain retriever."""

import shutil

import pytest
from PIL import Image

import cig_audit
from cig_audit.settings.plans import DEMO_STUDENT, demo_plan
from cig_core.demo import FILES
from recipes.demo.judge import pseudo_target_accuracy
from tests.support.world import final, radii, results, select


def test_recall_and_the_methods_radii(cli, tmp_path):
    assert cli("evaluate --model demo --json").json()["Recall@5"] >= 0.8
    assert cli("demo --composer sum --subset 5 --attack-queries 2 --k 5 --out", tmp_path).code == 0
    total = {
        method: sum(radii(results(tmp_path), method=method)) for method in ("quantile", "retrievalguard", "text-margin")
    }
    assert total["quantile"] >= 20 * max(total["retrievalguard"], total["text-margin"]) > 0


def test_the_demo_guards_its_model_and_proves_more_than_the_text_finds(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(DEMO_STUDENT, "steps", 40)
    assert cli("demo --subset 6 --attack none --out", tmp_path).code == 0
    content = results(tmp_path)
    proved = sum(row["upload_steps"] > 1 for row in final(content, method="deterministic"))
    by_text = sum(row["text_only_rank"] <= 5 for row in select(content["rankings"], retriever="plain"))
    assert (content["settings"]["keep"], any(query["trained_on"] for query in content["queries"])) == (1, False)
    assert proved > by_text
    assert demo_plan({"sigma": [0.1]}).runs[0].retriever.composer == "cig"


def test_a_run_of_the_demo_model_needs_no_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"model": "demo", "subset": 1, "attack": "none"}
    first, again, other = (cig_audit.run(**small, n=n) for n in (20, 20, 30))
    assert first == again != other
    assert first.parent == tmp_path / "runs"
    assert max(row["n"] for row in results(other)["certificates"]) == 30


def test_inversion_beats_image_only_and_text_only(cli):
    recall = {
        name: cli(f"evaluate --model demo --json --composer {name}").json()["Recall@1"]
        for name in ("image", "text", "inversion")
    }
    assert recall["inversion"] > max(recall["image"], recall["text"])


def test_pseudo_targets_have_the_garment_and_the_change():
    assert pseudo_target_accuracy() >= 0.7


def test_text_only_samples_nothing_and_a_hit_cannot_be_lost(cli, tmp_path):
    assert cli("demo --composer text --subset 4 --k 1 --k 70 --offset none --offset text --out", tmp_path).code == 0
    content = results(tmp_path)
    assert {query["samples"] for query in content["queries"]} == {0}
    assert radii(content, k=70) == [pytest.approx(3072**0.5)] * 40
    assert set(radii(content, k=1)) == {0}


def test_frozen_pseudo_targets_from_a_folder_are_conditional_everywhere(cli, tmp_path):
    (tmp_path / "pseudo").mkdir()
    shutil.copy(FILES / "gallery" / "boot-red-plain.png", tmp_path / "pseudo" / "00007.png")
    (tmp_path / "queries.csv").write_text("id,reference,text,target\n7,dress-blue-plain,is green,boot-red-plain\n")
    flags = [
        "--gallery",
        FILES / "gallery",
        "--queries",
        tmp_path / "queries.csv",
        "--pseudo-targets",
        tmp_path / "pseudo",
    ]
    ran = cli(
        "run --model demo --composer cig-frozen --fusion image --fusion-weight 50 --n 200 --k 1",
        flags,
        "--out",
        tmp_path / "run",
    )
    content = results(tmp_path / "run")
    assert final(content, method="quantile")[0]["status"] == "certified"  # only the supplied picture leads there
    assert all(row["conditional"] for name in ("certificates", "attacks", "rankings") for row in content[name])
    assert "The defended retriever (conditional) is certified" in ran.out
    assert cli("gate", tmp_path / "run", "--method quantile --radius 0 --min-certified-recall 0").code == 1


def test_search(cli, tmp_path):
    found = cli(
        "search --model demo --composer cig --reference boot-blue-plain --json --top 3 --sheet",
        tmp_path / "sheet.png",
        ["--text", "is red"],
    ).json()
    assert [row["rank"] for row in found] == [1, 2, 3]
    assert found[0]["id"] == "boot-red-plain.png"
    colours = Image.open(tmp_path / "sheet.png").crop((360, 90, 660, 390)).resize((1, 1)).getpixel((0, 0))
    assert colours[0] > 2 * colours[2]  # the pseudo-target is red
    assert "did you mean" in cli("search --model demo --reference boot-blue-plan").err
