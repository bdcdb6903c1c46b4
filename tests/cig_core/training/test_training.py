import csv
import os
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from cig_core.data.preprocessing import Preprocessing
from cig_core.demo import FILES
from cig_core.training.inversion import Masked, mask
from cig_core.training.pairs import Pairs

UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def train(cli, tmp_path):
    files = sorted((FILES / "gallery").iterdir())[::16]
    rows = [
        f"{file},a {colour} {garment} that is {pattern}"
        for file in files
        for garment, colour, pattern in [file.stem.split("-")]
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,caption", *rows]))
    return lambda out, flags: cli(
        "train --model demo --batch-size 4 --data", tmp_path / "pairs.csv", "--out", tmp_path / out, flags
    )


@pytest.mark.parametrize(
    ("caption", "keyword", "rest"),
    [
        ("a red car parked on the street", "a red car", "parked on the street"),
        ("A photo of two small dogs playing in the snow.", "two small dogs", "playing in the snow"),
        ("a blue dress that is striped", "a blue dress", "is striped"),
        ("running quickly", "", "running quickly"),
        ("", "", ""),
    ],
)
def test_keyword_masking(caption, keyword, rest):
    assert mask(caption) == Masked(keyword, rest)


def test_only_cross_attention_keys_and_values_move(train, tmp_path):
    assert train("out", "--steps 2 --learning-rate 0.01").code == 0
    before, after = load_file(FILES / "generator" / UNET), load_file(tmp_path / "out" / UNET)
    moved = {name for name in before if not torch.equal(before[name].float(), after[name])}
    assert moved == {name for name in before if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight"))} != set()


@pytest.mark.parametrize(("part", "file"), [("generator", UNET), ("inversion", "inversion.safetensors")])
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, part, file):
    for out, steps in (("whole", 4), ("broken", 2), ("broken", 4)):
        assert train(out, f"--part {part} --steps {steps} --learning-rate 0.01").code == 0
    torch.testing.assert_close(
        load_file(tmp_path / "broken" / file), load_file(tmp_path / "whole" / file), atol=0, rtol=0
    )
    assert "other data, weights or settings" in train("broken", f"--part {part} --steps 5 --seed 1").err


def test_a_second_process_adds_its_gradient(train, tmp_path):
    """The first process draws what a lone one draws, so the weights can differ only by the second's batch."""
    assert train("alone", "--steps 1 --learning-rate 0.01").code == 0
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = "--local-addr 127.0.0.1 -m cig_audit train --model demo --batch-size 4 --steps 1 --learning-rate 0.01"
    words = [sys.executable, *launch.split(), *command.split(), "--data", "pairs.csv", "--out", "two"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(words, cwd=tmp_path, env=os.environ | loopback, check=True, timeout=300)
    alone, two = (load_file(tmp_path / out / UNET) for out in ("alone", "two"))
    # Adam's first step moves each weight by the learning rate, along its gradient's sign.
    turned = torch.cat([(alone[name] - two[name]).abs().flatten() > 0.01 for name in alone if "attn2.to_v" in name])
    assert 0.05 < turned.float().mean() < 0.5


@pytest.mark.parametrize("data", ["pairs", "pictures", "texts"])
def test_an_inversion_network_learnt_without_triplets_beats_the_picture_and_the_text(cli, tmp_path, data):
    """Ten items differ from a reference by one word, and 32 or more fit a text. Either alone finds 1 in 10 at best."""
    files = sorted((FILES / "gallery").iterdir())
    captions = ["a {1} {2} {0} that is {1}".format(*file.stem.split("-")) for file in files]
    tables = {"pairs": ["image,caption", *map("{},{}".format, files, captions)], "texts": ["caption", *captions]}
    (tmp_path / "data.csv").write_text("\n".join(tables.get(data, [])))
    source = FILES / "gallery" if data == "pictures" else tmp_path / "data.csv"
    ran = cli("train --model demo --part inversion --steps 80 --save-every 40 --data", source, "--out", tmp_path)
    assert ran.code == 0, ran.err
    assert "step 80, loss" in ran.err
    first, last = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert float(last["loss"]) < float(first["loss"])
    assert float(last["held-out Recall@1"]) > 0.5
    weights = tmp_path / "inversion.safetensors"
    scores = cli("evaluate --model demo --composer inversion --json --subset 50 --inversion-weights", weights).json()
    assert scores["Recall@1"] > 0.1


@pytest.mark.parametrize(
    ("part", "table", "message"),
    [
        ("generator", "caption\na cat", "1 texts without pictures, and the generator needs both"),
        ("inversion", "caption\na cat\na dog", "at least 8 examples, and there are 2"),
        ("inversion", "caption" + 9 * "\na red tee", "all have the same embedding"),
        ("inversion", "a cat\na dog", "needs a column named image or caption"),
        ("inversion", "image,caption\n,a cat", "row 2: needs one image"),
    ],
)
def test_data_that_cannot_be_learnt_from_is_refused(cli, tmp_path, part, table, message):
    (tmp_path / "data.csv").write_text(table)
    ran = cli(f"train --model demo --part {part} --data", tmp_path / "data.csv", "--out", tmp_path)
    assert (ran.code, message in ran.err) == (2, True), ran.err


def test_missing_images_and_captions_are_listed(cli, world):
    (world.gallery / "item-00.txt").write_text("a cat")
    ran = cli("train --model demo --data", world.gallery, "--out", world.root / "out")
    assert (ran.code, "11 problems" in ran.err, "item-01.txt" in ran.err) == (2, True, True)


def test_training_pictures_are_put_on_the_background(tmp_path, rng):
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("a red dress")
    on_black = Pairs(tmp_path, "#000000")
    assert on_black.drawer(Preprocessing(8))(rng, 1).images.max() == 0
    assert on_black.digest() != Pairs(tmp_path).digest()
