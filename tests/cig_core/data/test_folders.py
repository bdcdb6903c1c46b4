"""Folders as people and their file servers keep them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

from cig_core.data.gallery import scan, scan_for
from cig_core.data.queries import read_queries
from cig_core.errors import InputError
from cig_core.training.pairs import Pairs
from tests.support.world import TOYS, save


def pictures(folder, *names):
    for level, name in enumerate(names):
        save(np.full((4, 4, 3), 10 * level), folder / name)


@pytest.mark.parametrize(
    "kept",
    ["#recycle", "#snapshot/GMT-1", "@Recycle", "@Recently-Snapshot", "$Recycle.Bin", "~snapshot", "a/lost+found"],
)
def test_what_a_system_keeps_is_passed_over(tmp_path, kept):
    pictures(tmp_path, "#1/a.png", "@home/b.png", "recycle/c.png", f"{kept}/deleted.png")
    gallery = scan(tmp_path)
    assert (gallery.ids, gallery.notices) == (["#1/a.png", "@home/b.png", "recycle/c.png"], ())


@pytest.mark.parametrize("raw", ["IMG_1.CR2", "img_1.nef", "IMG_1.CR3", "IMG_1.jxl", "IMG_1.svg", "b.dng"])
def test_a_file_that_cannot_be_read_is_passed_over_beside_its_twin(tmp_path, raw):
    pictures(tmp_path, "IMG_1.JPG", "b.dng.jpg")
    (tmp_path / raw).touch()
    gallery = scan(tmp_path)
    assert (gallery.ids, gallery.notices) == (["IMG_1.JPG", "b.dng.jpg"], ())


def test_a_raw_file_is_missed_where_its_namesake_is_in_another_folder(tmp_path):
    pictures(tmp_path, "2019/IMG_1.jpg", "2020/IMG_2.jpg")
    (tmp_path / "2020" / "IMG_1.RAF").touch()
    assert "2020/IMG_1.RAF" in scan(tmp_path).notices[0]
    (tmp_path / "2020" / "IMG_1.CR2").touch()
    with pytest.raises(InputError, match=r"IMG_1\.CR2: .*not supported"):
        scan(tmp_path)


def test_a_link_hides_nothing_and_doubles_nothing(tmp_path):
    folder = tmp_path / "gallery"
    pictures(tmp_path, "gallery/winter/3.png", "gallery/winter/hats/4.png", "gallery/.old/5.png", "outside/6.png")
    links = {"current": "winter", "a": "winter/hats", "b": "../outside", "c": "b", "old": ".old", "winter/up": ".."}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    gallery = scan(folder)
    assert gallery.ids == ["b/6.png", "old/5.png", "winter/3.png", "winter/hats/4.png"]
    names = {"winter/3.png": 2, "current/3": 2, "a/4.png": 3, "current/hats/4": 3, "c/6": 0, "current/up/a/4": 3}
    assert {name: gallery.find(name) for name in names} == names
    assert gallery.find("winter/up/" * 2000 + "current/3") == 2
    assert gallery.find("current/4.png") is None
    indexed = scan_for(["c/6.png", "current/3.png"], folder)
    assert [indexed.find(name) for name in ("winter/3.png", "current/3.png", "b/6")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("folder_form", "file_form", "typed"), [("NFD", "NFD", "NFC"), ("NFC", "NFC", "NFD"), ("NFC", "NFD", "NFC")]
)
def test_a_file_is_found_however_its_accents_are_encoded(cli, world, folder_form, file_form, typed):
    file = world.root / unicodedata.normalize(folder_form, "été") / unicodedata.normalize(file_form, "café.png")
    file.parent.mkdir()
    (world.root / "ref-3.png").rename(file)
    name = unicodedata.normalize(typed, "été/café.png")
    world.ask(f"{name},x", header="image,caption")
    assert read_queries(world.queries, scan(world.gallery)).queries[0].reference.path == file
    assert Pairs(world.queries).pictures[0].path == file
    found = cli("search --json --gallery", world.gallery, f"--retriever {TOYS}:linear --reference", world.root / name)
    assert found.json()[0]["id"] == "item-03.png"


def test_equal_pixels_are_one_picture(tmp_path, rng):
    pixels = rng.integers(256, size=(4, 6, 3))
    for name, each in {"a.png": pixels, "b.png": pixels ^ 1, "c.png": pixels.reshape(6, 4, 3)}.items():
        save(each, tmp_path / name)
    with Image.open(tmp_path / "a.png") as image:
        image.save(tmp_path / "a.webp", lossless=True)
        image.convert("RGBA").save(tmp_path / "opaque.tif")
    assert scan(tmp_path).copies() == [[0, 1, 4], [2], [3]]


@pytest.mark.parametrize("out", ["gallery", "gallery/runs/first", "link/run", "outside/run", "uploads/run"])
def test_a_run_does_not_write_among_its_own_pictures(cli, world, out):
    pictures(world.root, "outside/a.png", "uploads/a.png")
    (world.root / "link").symlink_to("gallery")
    (world.gallery / "more").symlink_to("../outside")
    before = sorted(world.root.rglob("*"))
    ran = cli("run", world.flags(out=out), "--queries", world.root / "uploads")
    assert (ran.code, "would join the pictures in" in ran.err) == (2, True)
    assert sorted(world.root.rglob("*")) == before


def test_evidence_cannot_be_the_gallery_either(cli, world):
    world.gallery = world.gallery.rename(world.root / "attacked")
    assert "would join the pictures in" in cli("run", world.flags(out=".")).err


@pytest.mark.parametrize("out", ["gallery/.runs/first", "gallery-2", "."])
def test_a_run_may_lie_where_no_picture_is_sought(world, audit, out):
    audit("--no-certify --attack pgd --attack-steps 2 --subset 1", out=out)
    assert list((world.root / out / "attacked").iterdir())
    assert len(scan(world.gallery)) == 12
