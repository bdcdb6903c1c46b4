"""What a newcomer meets: `try`, a folder as queries, `evaluate`, and refusals that come before any download."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import cig_audit
from cig_audit.first_audit import first_audit
from cig_core.demo import FILES
from cig_core.errors import InputError
from tests.support.world import TOYS, final, results, select


@pytest.fixture
def no_model(monkeypatch):
    def load(*_):
        raise AssertionError("a model was loaded, so its weights would have been downloaded")

    monkeypatch.setattr("cig_core.loading.load_encoder", load)


def test_try_attacks_certifies_and_leaves_settings_to_go_on_from(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("cig_audit.harden.recipe.MLP_STEPS", 20)
    monkeypatch.setattr("cig_audit.first_audit._MOST_QUERIES", 3)
    monkeypatch.setattr("cig_audit.first_audit._FEWEST_FOR_TOP_FIVE", 10)
    monkeypatch.chdir(tmp_path)
    (pictures := tmp_path / 'my "shop"').mkdir()
    for file in sorted((FILES / "gallery").iterdir())[::15]:
        shutil.copy(file, pictures / f"é|{file.name}")
    ran = cli("try", pictures, "--model demo")
    assert (ran.code, "runs/try/report.html" in ran.out) == (0, True), ran.err
    content = results(out := tmp_path / "runs" / "try")
    assert {(row["retriever"], row["threat"]) for row in content["attacks"]} == {("plain", "upload")}
    assert (content["settings"]["keep"], content["provenance"]["gallery_size"]) == (1, 15)
    assert [query["trained_on"] for query in content["queries"]] == [False] * 3
    firsts = {row["query"]: row["top"][0] for row in select(content["rankings"], retriever="plain")}
    assert {row["query"]: row["target"] for row in final(content, method="deterministic")} == firsts
    assert "stand for new uploads" in (out / "report.html").read_text(encoding="utf-8")
    assert cli("run", out / "audit.toml", "--attack none").code == 0
    assert results(out / "next")["certificates"] == content["certificates"]


def test_no_query_has_a_copy_in_the_gallery_and_equal_pixels_are_one_item(world):
    for file in sorted(world.gallery.iterdir()):
        Image.open(file).save(file.with_suffix(".webp"), lossless=True)
    first_audit(world.gallery, out := world.root / "out", "demo")
    items = [Image.open(world.gallery / name).tobytes() for name in json.loads((out / "gallery.json").read_text())]
    uploads = [Image.open(file).tobytes() for file in (out / "queries").iterdir()]
    assert (len(uploads), len(items), len({*uploads, *items})) == (2, 10, 12)


def test_a_resized_copy_of_a_query_leaves_the_gallery_too(tmp_path, rng):
    (pictures := tmp_path / "pictures").mkdir()
    for number in range(10):
        picture = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((128, 128))
        picture.save(pictures / f"{number}.png")
        picture.resize((96, 96)).save(pictures / f"{number}.jpg", quality=90)
    first_audit(pictures, out := tmp_path / "out", "demo")
    items = [Image.open(pictures / name) for name in json.loads((out / "gallery.json").read_text())]
    for upload in map(Image.open, (out / "queries").iterdir()):
        assert min(np.abs(np.float32(upload) - np.float32(each.resize(upload.size))).mean() for each in items) > 20


def test_try_resumes_but_overwrites_nothing(world):
    config = first_audit(world.gallery, world.root / "out", "demo").config
    assert first_audit(world.gallery, world.root / "out", "demo").config == config
    config.write_text(mine := config.read_text() + "seed = 3\n")
    with pytest.raises(InputError, match="toml was changed"):
        first_audit(world.gallery, world.root / "out", "demo")
    assert config.read_text() == mine


def test_try_refuses_bad_pictures_before_any_model_or_file(cli, world, no_model):
    def refusal(out=world.root / "out"):
        ran = cli("try", world.gallery, "--out", out)
        assert (ran.code, out.exists()) == (2, False)
        return ran.err

    assert "would join the pictures" in refusal(world.gallery / "out")
    (world.gallery / "broken.jpg").write_text("not a picture")
    assert "broken.jpg: not a readable image" in refusal()
    for file in sorted(world.gallery.iterdir())[:6]:
        file.unlink()
    assert "holds 7 different" in refusal()


@pytest.mark.parametrize("command", ["run", "evaluate"])
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", 'no "text" column'),
        ("--composer sum --model org/name", 'no "text" column'),
        ("--composer inversion --inversion-weights absent.pt", "absent.pt: no such file"),
    ],
)
def test_inputs_are_refused_before_any_download(cli, world, no_model, command, flags, said):
    world.ask("ref-0.png,item-00", header="reference,target")
    ran = cli(command, world.flags()[:6], flags)
    assert (ran.code, said in ran.err) == (2, True), ran.err


def test_a_folder_of_photos_protects_the_plain_first_result(audit, world):
    (photos := world.root / "photos" / "day 1").mkdir(parents=True)
    shutil.copy(world.root / "ref-3.png", photos)
    (photos / "own.png").symlink_to(world.gallery / "item-05.png")
    content = audit("--k 1 --queries", photos.parent)
    assert {query["id"]: query["excluded"] for query in content["queries"]} == {
        "day 1/own.png": ["item-05.png"],
        "day 1/ref-3.png": [],
    }
    assert select(final(content, method="quantile"), query="day 1/ref-3.png")[0]["target"] == "item-03.png"


def test_evaluate_counts_and_gives_no_recall_that_cannot_fail(cli, world):
    for name in ("item-10.png", "item-11.png"):
        (world.gallery / name).unlink()
    world.ask(*(f"q{i},ref-{i}.png,,item-0{i}" for i in range(3)), "wrong,ref-3.png,,item-09")
    scores = cig_audit.evaluate(gallery=world.gallery, queries=world.queries, retriever=f"{TOYS}:linear")
    assert [name for name in scores if name.startswith("Recall") and " " not in name] == ["Recall@1", "Recall@5"]
    assert (scores["Recall@1"], scores["Recall@1 hits"], scores["queries"]) == (0.75, 3, 4)
    low, high = scores["Recall@1 low"], scores["Recall@1 high"]
    assert (4 * low**3 - 3 * low**4, high**4) == pytest.approx((0.025, 0.975))
    assert "3 of 4; 95% interval 19.4% to 99.4%" in cli("evaluate", world.flags()[:4], world.flags()[6:8]).out


def test_search_says_how_it_read_a_transparent_reference_for_an_index(cli, world):
    Image.new("RGBA", (8, 8), (9, 9, 9, 100)).save(reference := world.root / "clear.png")
    np.save(world.root / "index.npy", np.eye(3, 16, dtype=np.float32))
    (world.root / "ids.txt").write_text("a\nb\nc\n")
    index = ["--index", world.root / "index.npy", "--ids", world.root / "ids.txt"]
    assert "--background white" in cli("search --reference", reference, index, world.flags()[6:8]).err


def test_a_run_is_labelled_by_its_commit_unless_told(audit, world, monkeypatch):
    monkeypatch.chdir(world.root)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(world.root.parent))
    assert audit("--k 1 --subset 1", out="bare")["provenance"]["label"] == ""
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run(git + words, check=True)
    commit = subprocess.check_output([*git, "log", "--format=%H"], text=True).strip()
    assert audit("--k 1 --subset 1")["provenance"]["label"] == commit
    assert audit("--k 1 --subset 1 --label v2")["provenance"]["label"] == "v2"
