"""The four benchmarks: small layouts written here, and the real annotations where they are at hand."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from cig_core.data.benchmarks import BENCHMARKS, read_split, score_submission
from cig_core.errors import InputError
from tests.support.world import TOYS, final, results, save, select

LINEAR = ["--retriever", f"{TOYS}:linear"]
BASE, STEP = np.random.default_rng(0).integers(-40, 41, (2, 8, 8, 3))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def picture(number, path):
    """Pictures on an arc, at growing steps: for picture 0, the order is 0, 1, 2, …"""
    angle = 0.15 * number + 0.01 * number**2
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(128 + 2 * (np.cos(angle) * BASE + np.sin(angle) * STEP)).astype(np.uint8)).save(path, "PNG")


@pytest.fixture
def cirr(tmp_path):
    names = [f"dev-{i}" for i in range(8)]
    for i, name in enumerate(names):
        picture(i, tmp_path / "cirr" / "img_raw" / "dev" / f"{name}.png")
    members = {"img_set": {"members": [names[i] for i in (0, 3, 4, 5, 6, 7)]}, "reference": "dev-0", "caption": " "}
    rows = [members | {"pairid": 10, "target_hard": "dev-3"}, members | {"pairid": 11, "target_hard": "dev-6"}]
    for split, content in (("val", rows), ("test1", [members | {"pairid": 12}])):
        write(tmp_path / "cirr" / "captions" / f"cap.rc2.{split}.json", content)
        write(
            tmp_path / "cirr" / "image_splits" / f"split.rc2.{split}.json",
            {name: f"./dev/{name}.png" for name in names},
        )
    return ["--dataset", "cirr", "--data-root", tmp_path, *LINEAR]


def test_cirr_removes_the_reference_and_ranks_subsets(cli, cirr, tmp_path):
    """The targets are 3rd and 6th in the gallery, and 1st and 4th in the subset."""
    scores = cli("evaluate --json", cirr, "--out", tmp_path / "out").json()
    expected = {"Recall@1": 0, "Recall@5": 0.5, "Recall@10": 1, "Recall@50": 1}
    assert scores == expected | {"Recall_subset@1": 0.5, "Recall_subset@2": 0.5, "Recall_subset@3": 0.5}
    annotations = tmp_path / "cirr" / "captions" / "cap.rc2.val.json"
    assert (
        cli(
            "score --dataset cirr --json --annotations",
            annotations,
            "--submission",
            tmp_path / "out" / "cirr-val-recall.json",
        ).json()
        == expected
    )
    assert cli("run --n 300 --sigma 0.02 --k 1 --attack none", cirr, "--out", tmp_path / "run").code == 0
    rows = final(results(tmp_path / "run"), query="10", method="quantile")
    assert {row["scope"]: row["status"] for row in rows} == {"gallery": "miss", "subset": "certified"}


def test_a_test_split_gives_submission_files(cli, cirr, tmp_path):
    assert "--out writes the submission" in cli("evaluate --split test", cirr).err
    assert cli("evaluate --split test", cirr, "--out", tmp_path / "out").code == 0
    content = json.loads((tmp_path / "out" / "cirr-test-recall_subset.json").read_text())
    assert content == {"version": "rc2", "metric": "recall_subset", "12": ["dev-3", "dev-4", "dev-5"]}


def test_missing_images_are_listed_and_skipped_only_on_request(cli, cirr, tmp_path):
    (tmp_path / "cirr" / "img_raw" / "dev" / "dev-1.png").unlink()
    (tmp_path / "cirr" / "img_raw" / "dev" / "dev-6.png").write_bytes(b"")
    ran = cli("evaluate", cirr)
    assert (ran.code, "dev-1.png: no such file" in ran.err, "dev-6.png" in ran.err) == (2, True, True)
    ran = cli("evaluate --json --skip-missing", cirr)
    assert "Skipped 2 missing images and 1 queries" in ran.err
    assert ran.json()["Recall@5"] == 1


def test_an_image_that_is_cut_off_in_its_pixels_is_skipped_too(cli, cirr, rng, tmp_path):
    path = tmp_path / "cirr" / "img_raw" / "dev" / "dev-1.png"
    Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:-500])
    ran = cli("evaluate --skip-missing", cirr)
    assert (ran.code, "not the benchmark's: dev-1." in ran.err) == (0, True), ran.err


def test_circo_keeps_the_reference_and_has_several_targets(cli, tmp_path):
    coco = tmp_path / "COCO2017_unlabeled"
    for i in range(8):
        picture(i, coco / "unlabeled2017" / f"{i:012}.jpg")
    write(
        coco / "annotations" / "image_info_unlabeled2017.json",
        {"images": [{"id": i, "file_name": f"{i:012}.jpg"} for i in range(8)]},
    )
    row = {"id": 0, "reference_img_id": 0, "relative_caption": "x", "target_img_id": 6, "gt_img_ids": [6, 1, 3]}
    write(tmp_path / "annotations" / "val.json", [row])
    flags = ["--dataset", "circo", "--data-root", tmp_path, *LINEAR]
    scores = cli("evaluate --json", flags, "--out", tmp_path / "out").json()  # hits in places 2, 4 and 7
    assert (scores["mAP@5"], scores["mAP@10"]) == pytest.approx(((1 / 2 + 2 / 4) / 3, (1 / 2 + 2 / 4 + 3 / 7) / 3))
    assert (scores["Recall@5"], scores["Recall@10"]) == (0, 1)
    assert json.loads((tmp_path / "out" / "circo-val.json").read_text()) == {"0": list(range(8))}
    cli("run --n 300 --sigma 0.02 --k 1 --k 2 --attack none", flags, "--out", tmp_path / "run")
    rows = final(results(tmp_path / "run"), method="quantile")
    assert [(row["target"], row["status"]) for row in rows] == [("1", "miss"), ("1", "certified")]


def test_fashioniq_searches_each_category_and_averages_them(cli, tmp_path):
    for i in range(13):
        picture(i, tmp_path / "images" / f"B{i}.{'png' if i % 2 else 'jpg'}")
    for category, members, targets in (("dress", range(13), [9, 10, 11]), ("shirt", [0, 12], [12])):
        write(tmp_path / "image_splits" / f"split.{category}.val.json", [f"B{i}" for i in members])
        write(
            tmp_path / "captions" / f"cap.{category}.val.json",
            [{"candidate": "B0", "target": f"B{i}", "captions": ["a.", ""]} for i in targets],
        )
    flags = ["--dataset", "fashioniq", "--data-root", tmp_path, "--category", "dress", "--category", "shirt", *LINEAR]
    scores = cli("evaluate --json", flags, "--out", tmp_path / "out").json()
    assert (scores["dress/Recall@10"], scores["shirt/Recall@10"], scores["Recall@10"]) == pytest.approx(
        (1 / 3, 1, 2 / 3)
    )
    files = [
        "--annotations",
        tmp_path / "captions" / "cap.dress.val.json",
        "--submission",
        tmp_path / "out" / "dress.val.pred.json",
    ]
    assert cli("score --dataset fashioniq --json", files).json()["Recall@10"] == pytest.approx(1 / 3)
    cli("run --n 100 --sigma 0.02 --k 2 --attack none --subset 4", flags, "--out", tmp_path / "run")
    assert [
        row["query"] for row in select(final(results(tmp_path / "run"), method="quantile"), status="certified")
    ] == ["shirt/0"]


def test_genecis_has_its_own_galleries_and_a_repeated_target_ties(cli, tmp_path):
    for i in range(5):
        picture(i, tmp_path / "val2017" / f"{i:012}.jpg")
    rows = [
        {
            "condition": "x",
            "reference": {"val_image_id": 0},
            "target": {"val_image_id": 2},
            "gallery": [{"val_image_id": i} for i in others],
        }
        for others in ([3, 4], [2, 4], [1, 4])
    ]
    write(tmp_path / "genecis" / "change_object.json", rows)
    flags = ["--dataset", "genecis", "--data-root", tmp_path, "--category", "change_object", *LINEAR]
    scores = cli("evaluate --json", flags).json()
    assert (scores["Recall@1"], scores["Recall@2"]) == pytest.approx((1 / 3, 1))
    cli("run --n 300 --sigma 0.02 --k 1 --attack none", flags, "--out", tmp_path / "run")
    assert [row["status"] for row in final(results(tmp_path / "run"), method="quantile")] == [
        "certified",
        "miss",
        "miss",
    ]


def test_genecis_crops(tmp_path):
    rows, columns = np.indices((100, 100))
    (tmp_path / "VG_100K_2").mkdir()
    Image.fromarray(np.stack([columns, rows, 0 * rows + 255], -1).astype(np.uint8)).save(
        tmp_path / "VG_100K_2" / "5.jpg", "PNG"
    )
    inner, corner = ({"image_id": "5", "instance_bbox": box} for box in ([50, 40, 20, 10], [0, 80, 10, 40]))
    write(tmp_path / "focus_attribute.json", [{"condition": "x", "reference": inner, "target": corner, "gallery": []}])
    (entry,), pictures = read_split("genecis", tmp_path, "val", ["focus_attribute"])
    crop = np.array(pictures[entry.reference].load())  # x 36–70 and y 33–50, centred on a square
    assert (crop.shape, crop[8, 0].tolist(), crop[24, 33].tolist(), crop[7, 0].tolist()) == (
        (34, 34, 3),
        [36, 33, 255],
        [69, 49, 255],
        [0, 0, 0],
    )
    clamped = np.array(pictures[entry.targets[0]].load())  # x 0–17, y 52–100
    assert ((clamped[..., 2] == 255).sum(), clamped.shape[0]) == (17 * 48, 48)


@pytest.mark.parametrize(
    ("submission", "message"),
    [
        ({"0": [1, 1]}, "lists an image twice"),
        ({}, "has no ranking"),
        ({"0": [1], "9": [1]}, "query 9 is not in"),
        ([1], "published form"),
    ],
)
def test_a_bad_submission_is_refused(cli, tmp_path, submission, message):
    write(
        tmp_path / "val.json",
        [{"id": 0, "reference_img_id": 0, "relative_caption": "", "target_img_id": 1, "gt_img_ids": [1]}],
    )
    write(tmp_path / "mine.json", submission)
    ran = cli("score --dataset circo --annotations", tmp_path / "val.json", "--submission", tmp_path / "mine.json")
    assert (ran.code, message in ran.err) == (2, True)


def test_real_circo_scores_equal_the_official_scripts(cli, samples):
    circo = samples / "circo"
    files = [
        "--annotations",
        circo / "annotations" / "val.json",
        "--submission",
        circo / "submission_examples" / "submission_val.json",
    ]
    scores, official = (
        cli("score --dataset circo --json", files).json(),
        json.loads((circo / "submission_val_scores.json").read_text()),
    )
    names = {"mAP": "mAP@{}", "recall": "Recall@{}", "semantic_mAP@10": "{}/mAP@10"}
    expected = {form.format(key): value for part, form in names.items() for key, value in official[part].items()}
    assert scores == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "flags", "count"),
    [("cirr", "", 20), ("fashioniq", "", 60), ("genecis", "--category change_object --category focus_object", 40)],
)
def test_real_annotations_load_and_run(cli, samples, tmp_path, rng, name, flags, count):
    shutil.copytree(samples / name, root := tmp_path / name, copy_function=shutil.copyfile)
    for folder in (root, *root.rglob("*/")):
        folder.chmod(0o755)
    entries, pictures = BENCHMARKS[name].read_split(root, "val", flags.split()[1::2] or BENCHMARKS[name].categories)
    assert len(entries) == count
    for each in pictures.values():
        save(rng.integers(256, size=(32, 32, 3)), each.path)
    ran = cli(
        f"evaluate --json --model demo --composer inversion --dataset {name}",
        flags,
        "--data-root",
        root,
        "--out",
        tmp_path / "out",
    )
    assert all(0 <= value <= 1 for value in ran.json().values())
    if name == "cirr":
        theirs = json.loads((root / "demo_files" / "test1_pred_ranks_recall.json").read_text())
        ours = json.loads((tmp_path / "out" / "cirr-val-recall.json").read_text())
        assert [(key, ours[key]) for key in list(ours)[:2]] == [(key, theirs[key]) for key in ("version", "metric")]
        assert {len(ours[entry.id]) for entry in entries} == {50}


CIRCO_ROW = {"id": 0, "reference_img_id": 1, "relative_caption": "is red", "target_img_id": 2, "gt_img_ids": [2, 3]}


def test_ids_that_a_data_frame_made_floats_score_as_before(tmp_path):
    write(tmp_path / "val.json", [CIRCO_ROW | {"id": 0.0, "target_img_id": 2.0, "gt_img_ids": [2.0, 3.0]}])
    write(tmp_path / "submission.json", {"0": [2.0, 3]})
    assert score_submission("circo", tmp_path / "val.json", tmp_path / "submission.json")["mAP@5"] == 1


@pytest.mark.parametrize("wrong", [2.5, float("inf"), None])
def test_a_submitted_id_is_never_rounded(tmp_path, wrong):
    write(tmp_path / "val.json", [CIRCO_ROW])
    write(tmp_path / "submission.json", {"0": [wrong, 3]})
    with pytest.raises(InputError, match=f"{wrong} stands where an id should"):
        score_submission("circo", tmp_path / "val.json", tmp_path / "submission.json")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("circo", [CIRCO_ROW | {"relative_caption": None}], "None stands where a caption should"),
        ("circo", [CIRCO_ROW | {"gt_img_ids": "23"}], "23 stands where a list should"),
        ("circo", [CIRCO_ROW, CIRCO_ROW], "2 queries have the id 0"),
        ("fashioniq", [{"candidate": "a", "captions": "is red"}], "is red stands where a list should"),
        ("fashioniq", [{"candidate": "a", "captions": ["is red"], "target": None}], "None stands where an id should"),
    ],
)
def test_annotations_of_another_form_are_refused(tmp_path, name, rows, message):
    write(tmp_path / "val.json", rows)
    with pytest.raises(InputError, match=message):
        BENCHMARKS[name].read_entries(tmp_path / "val.json")
