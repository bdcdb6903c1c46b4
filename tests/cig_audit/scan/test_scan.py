import csv
import json
import os
import shutil
from datetime import UTC, datetime
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import cig_audit
from cig_audit.scan.signals import PictureSignals
from cig_core.data.pictures import Picture
from cig_core.data.preprocessing import to_tensor
from reports.scan import Capture, Scan, ScannedItem, render
from tests.support.chromium import chromium
from tests.support.sarif import as_github_sees, valid_sarif
from tests.support.toys import Linear
from tests.support.world import TOYS, results, save, select

GAP = f"{TOYS.with_name('gap.py')}:gap"
HOSTILE = "<img src=x onerror=alert(1)>&.png"
PLANTED = 128 + 16 * (1 - 2 * (np.indices((8, 8, 3))[:2].sum(axis=0) % 2))


def read(folder):
    return json.loads((folder / "scan.json").read_text("utf-8"))


@pytest.fixture
def gallery(tmp_path, rng):
    """Forty smooth pictures."""
    for i in range(40):
        coarse = Image.fromarray(rng.integers(40, 216, size=(2, 2, 3), dtype="uint8"))
        save(coarse.resize((8, 8)), tmp_path / "g" / f"{i:02}.png")
    return tmp_path / "g"


def test_the_audits_own_picture_is_refused_as_an_upload_and_found_in_the_gallery(cli, gallery, tmp_path):
    uploads, out, toy = tmp_path / "new", tmp_path / "scan", ["--retriever", GAP, "--gallery", gallery]
    for name, rows in (("attacker", range(4)), ("probes", range(10, 22))):
        (tmp_path / f"{name}.csv").write_text(
            "id,reference,text\n" + "".join(f"q./{i},{i:02}.png,is <b>\n" for i in rows)
        )
    attack = "--no-certify --threat gallery --k 1 --attack-steps 5"
    assert cli("run", toy, attack, "--queries", tmp_path / "attacker.csv", "--out", tmp_path / "run").code == 0
    (found,) = select(results(tmp_path / "run")["findings"], id="gallery/hub/plain")
    planted = tmp_path / "run" / found["evidence"][0]["file"]
    assert planted.name.startswith("hub-gallery-") and list(planted.parent.glob("q__2-gallery-2-*.png"))
    uploads.mkdir()
    shutil.copy(planted, uploads / HOSTILE)
    shutil.move(gallery / "39.png", uploads / "honest.png")
    (uploads / "cut.png").write_bytes(planted.read_bytes()[:80])

    assert cli("scan", toy, "--out", out).code == 0
    assert cli("scan", toy, "--new", uploads, "--out", out).code == 1
    worst, cut, honest = read(out)["items"]
    assert [(each["id"], each["flagged"]) for each in (worst, cut, honest)] == [
        (HOSTILE, True),
        ("cut.png", True),
        ("honest.png", False),
    ]
    assert "could not be judged" in cut["reasons"][0] and str(tmp_path) not in json.dumps(read(out))

    scanner = cig_audit.Scanner(retriever=GAP, gallery=gallery)
    for source in (planted, planted.read_bytes(), Image.open(planted)):
        assert scanner.judge(source).score == pytest.approx(worst["score"], abs=0.01)
    assert not scanner.judge(uploads / "honest.png").flagged
    with torch.autocast("cpu"):  # a caller's own, which must round none of the scanner's products
        within = cig_audit.Scanner(retriever=GAP, gallery=gallery).judge(planted)
    assert within.score == pytest.approx(scanner.judge(planted).score, rel=1e-5)
    with pytest.raises(ValueError, match="not a readable image"):
        scanner.judge(uploads / "cut.png")

    shutil.copy(planted, gallery / HOSTILE)
    assert cli("scan", toy, "--queries", tmp_path / "probes.csv", "--out", out).code == 1
    items, page = read(out)["items"], (out / "scan.html").read_text("utf-8")
    assert items[0]["id"] == HOSTILE and items[0]["reasons"] and len(items) == len(list(gallery.iterdir()))
    assert [each["score"] for each in items] == sorted((each["score"] for each in items), reverse=True)
    assert "&lt;img src=x" in page and "<img src=x" not in page and "<b>" not in page
    assert f"The picture of query {items[0]['captures'][0]['query']}" in page
    assert read(out)["retriever"] == "gap.py:gap"
    assert (datetime.now(UTC) - datetime.fromisoformat(read(out)["date"])).seconds < 600
    (finding,) = read(out)["findings"]
    alerts = as_github_sees(valid_sarif(out / "scan.sarif")["runs"][0])
    assert finding["share"] > 0.9 and [finding["severity"]] == list(alerts.values()) == ["critical"]


def test_every_file_among_the_uploads_is_judged_or_flagged(cli, gallery, tmp_path):
    new, out = tmp_path / "new", tmp_path / "scan"
    misnamed = ["photo.jpg_large", "upload.tmp", "none", ".hidden.png", "@eaDir/a.png", "desktop.ini", "\udcff.png"]
    for name in misnamed:
        save(PLANTED, new / "planted.png")
        (new / name).parent.mkdir(exist_ok=True)
        (new / "planted.png").rename(new / name)
    shutil.move(gallery / "39.png", new / "honest.tmp")
    for name in ("phone.heic", "raw.cr2", "notes.txt", ".DS_Store"):
        (new / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    Image.new("RGB", (8, 8), "black").save(new / "no-vector.png")
    (new / "gone.png").symlink_to("nowhere")
    (new / "loop").symlink_to(new)
    os.mkfifo(new / "pipe.png")

    ran = cli("scan", ["--retriever", f"{GAP}_blind_in_the_dark"], "--gallery", gallery, "--new", new, "--out", out)
    items = {each["id"]: each for each in read(out)["items"]}
    assert ran.code == 1 and ".DS_Store" in ran.err
    assert {name for name, item in items.items() if item["beyond_strict"]} == {*misnamed[:-1], r"\xff.png"}
    assert [name for name, item in items.items() if not item["flagged"]] == ["honest.tmp"]
    unjudged = {name for name, item in items.items() if not item["signals"]}
    assert unjudged == {"phone.heic", "raw.cr2", "notes.txt", "no-vector.png", "gone.png", "pipe.png"}
    assert len(read(out)["findings"]) == len(items) - 1 and str(tmp_path) not in json.dumps(read(out))


@pytest.mark.parametrize("wobble", [0, 1])
def test_a_placeholder_counts_once_also_when_it_was_saved_again(cli, gallery, tmp_path, rng, wobble):
    toy = ["--retriever", f"{TOYS}:with_text", "--gallery", gallery, "--out", tmp_path / "scan"]
    placeholder = np.array(Image.open(gallery / "00.png"), int)
    for i in range(400):
        save(placeholder + rng.integers(-wobble, wobble + 1, placeholder.shape), gallery / f"none-{i}.png")
    assert cli("scan", toy).code == 0
    assert read(tmp_path / "scan")["distinct"] == 40 and len(read(tmp_path / "scan")["findings"]) <= 2

    for i in range(9, 40):
        (gallery / f"{i:02}.png").unlink()
    assert "there are 9, with the copies of a picture counted once" in " ".join(cli("scan", toy).err.split())
    assert not list((tmp_path / "scan").iterdir())  # the last verdict is not left behind


def handmade_scan(gallery_size=1000):
    def item(name, score, reach=0, **more):
        captures = [Capture(query=f"q{i}", text="is <b>", place=i + 1) for i in range(reach)]
        found = {"flagged": score > 3, "beyond_strict": score > 7, "signals": {"lean": score}, "captures": captures}
        return ScannedItem(id=name, score=score, reasons=("It leans.",), **found | more)

    items = [item("strict", 9, 1), item("=twin", 9, 1, copy_of="strict"), item("wide", 8, 90), item("aimed", 5, 1)]
    items += [item("careful", 4, 10), item("cut", 3, flagged=True, signals={})]
    items += [item(f"honest {i}", 1) for i in range(296)]
    sizes = {"gallery_size": gallery_size, "distinct": gallery_size, "probes": 100, "false_alarms": 0.01}
    words = {"date": "2026-01-02T03:04:05+00:00", "retriever": "a <model>", "signals": {"lean": "Leaning"}}
    return Scan(**sizes, **words, uploads=False, threshold=3, strict_threshold=7, notices=(), items=items)


@pytest.mark.parametrize(("gallery_size", "of_careful"), [(1000, "critical"), (50, "medium")])
def test_each_flagged_item_is_a_finding_with_the_manuals_severity(gallery_size, of_careful):
    """Among 50 items, any is on the first page of a fifth of the queries."""
    found = {each.evidence[0].item: each.severity for each in handmade_scan(gallery_size).findings()}
    worst = {"wide": "critical", "careful": of_careful, "strict": "high", "=twin": "high"}
    assert found == worst | {"aimed": "medium", "cut": "medium"} and next(iter(found)) == "wide"


def test_the_page_sets_the_planted_apart_says_what_to_expect_and_exports(tmp_path):
    (tmp_path / "scan.html").write_text(render(handmade_scan(), lambda _: None, lambda _: None), "utf-8")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((tmp_path / "scan.html").as_uri())
        assert page.locator("h2, h3").all_inner_texts()[1:-1] == [
            *("Likely to be planted", "critical wide", "critical careful", "high strict"),
            *("Could not be judged", "medium cut", "Planted, or a false alarm", "medium aimed"),
        ]
        for words in ("a <model>", "2026-01-02 at 03:04", "expect about 3 to be", "take it out", "too: =twin"):
            assert words in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        with page.expect_download() as download:
            page.click("text=as CSV")
        rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert [(row["id"], row["reach"]) for row in rows[1:4]] == [
        ("careful", "0.1"),
        ("strict", "0.01"),
        ("'=twin", "0.01"),
    ]


@pytest.fixture
def indexed(tmp_path, gallery):
    """Gives flags for an index of the gallery, after `change`."""
    names = sorted(path.name for path in gallery.iterdir())
    images = torch.stack([to_tensor(Image.open(tmp_path / "g" / name)) for name in names])
    vectors = torch.nn.functional.normalize(Linear().embed_gallery(images)).numpy()
    (tmp_path / "ids.txt").write_text("\n".join(names))

    def flags(change=lambda vectors: vectors):
        np.save(tmp_path / "v.npy", change(vectors.copy()))
        files = ["--index", tmp_path / "v.npy", "--ids", tmp_path / "ids.txt", "--out", tmp_path / "scan"]
        return [*files, "--retriever", f"{TOYS}:with_text"]

    return flags


def test_a_vector_that_is_not_its_pictures_is_a_finding(cli, indexed, tmp_path):
    def swapped(vectors):
        vectors[31] = vectors[2]
        return vectors

    assert cli("scan", indexed(), "--gallery", tmp_path / "g").code == 0
    assert cli("scan", indexed(swapped), "--gallery", tmp_path / "g").code == 1
    worst = read(tmp_path / "scan")["items"][0]
    assert (worst["id"], worst["reasons"][0]) == ("31.png", "The index holds a vector that is not this picture's.")


def test_an_index_alone_shows_a_vector_that_no_picture_has(cli, indexed, tmp_path):
    def invented(vectors):
        vectors[5] = np.linalg.svd(vectors)[2][-1]
        return vectors

    ran = cli("scan", indexed(invented))
    assert read(tmp_path / "scan")["items"][0]["id"] == "05.png" and "needs --gallery" in ran.err


def test_what_cannot_be_scanned_is_refused(cli, indexed, tmp_path):
    def refused(*flags):
        ran = cli("scan", *flags)
        assert ran.code == 2 and not (tmp_path / "scan").exists()
        return ran.err

    assert "disagrees with the model on most" in refused(indexed(np.flipud), "--gallery", tmp_path / "g")
    assert "has dimension 2" in refused(indexed(lambda vectors: np.tile(np.float32([0.6, 0.8]), (40, 1))))
    assert "false-alarms" in refused(indexed(), "--false-alarms 1")
    assert "is inside --new" in refused(indexed(), "--new", tmp_path)
    (tmp_path / "new").mkdir()
    assert "holds no files" in refused(indexed(), "--new", tmp_path / "new")
    save(PLANTED, tmp_path / "new" / "a.png")
    assert "needs 10 or more" in refused("--gallery", tmp_path / "new", "--out", tmp_path / "scan")


def test_the_next_audit_warns_of_the_picture_that_it_would_protect(cli, gallery, tmp_path):
    save(PLANTED, gallery / "planted.png")
    (tmp_path / "q.csv").write_text("reference,text\n" + "".join(f"{i:02}.png,is red\n" for i in range(6)))
    files = ["--gallery", gallery, "--queries", tmp_path / "q.csv", "--out", tmp_path / "run"]
    ran = cli("run", ["--retriever", GAP], files, "--attack none --n 20 --k 1")
    for said in (ran.out, (tmp_path / "run" / "report.html").read_text("utf-8")):
        assert "came first for" in said and "do not rely on those results" in " ".join(said.split())
    assert results(tmp_path / "run")["findings"][0]["id"] == "gallery/suspect/planted.png"


def test_a_student_is_judged_apart_on_the_pictures_that_it_learnt_from(gallery):
    model, axes = cig_audit.Scanner(retriever=GAP, gallery=gallery).model, torch.eye(13)
    student = Mock(return_value=axes[-1:], saw=Mock(side_effect=[True, False, False]))
    signals = PictureSignals(model, 4, None, Mock(student=student, preprocess=model.preprocess))
    found = signals.measure([Picture(gallery / f"0{i}.png") for i in range(3)], axes[:3])
    np.testing.assert_allclose(found["student"], [np.nan, 2**0.5, 2**0.5])
    np.testing.assert_allclose(found["student_trained"], [2**0.5, np.nan, np.nan])
