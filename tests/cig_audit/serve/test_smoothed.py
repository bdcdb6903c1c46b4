"""SmoothedRetriever and the denoisers."""

import io

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from certify.noise import NoisyFront
from cig_audit import SmoothedRetriever
from cig_audit.audit.job import offset_name
from cig_audit.store import read_run
from cig_core.data.preprocessing import to_tensor
from cig_core.errors import InputError
from cig_core.models.denoisers import load_denoiser
from tests.support import toys
from tests.support.reference import unit
from tests.support.serving import named
from tests.support.world import TOYS, select


def smoothed_by(run, **keywords):
    return SmoothedRetriever(run, **named(run) | keywords)


def test_it_serves_the_certified_mean_with_fresh_noise(audit, world, monkeypatch):
    audit("--offset none --offset text --offset query --offset-steps 30 --offset-rate 1", retriever="with_text")
    run, path, toy = world.root / "run", world.root / "ref-0.png", toys.WithText()
    assert not np.allclose(*(smoothed_by(run, offset="none").query_vector(path, "text 0") for _ in range(2)))
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    e = torch.from_numpy(np.load(io.BytesIO(read_run(run).blob(offset_name(0, 0.25, "text")))))
    served = {}
    for mode, shift in (("none", 0), ("text", e)):
        h = unit(toy.embed_gallery(to_tensor(Image.open(path)) + shift + 0.25 * torch.randn(40_000, 3, 8, 8)))
        served[mode] = smoothed_by(run, offset=mode).query_vector(Image.open(path), "text 0", samples=20_000)
        assert np.linalg.norm(served[mode] - unit(h.mean(0) + toy.text_vector("text 0").numpy())) < 0.03
    assert np.linalg.norm(served["none"] - served["text"]) > 0.2
    assert smoothed_by(run, offset="text").query_vector(path, "a new text").shape == (24,)
    with pytest.raises(ValueError, match="choose one"):
        smoothed_by(run)
    with pytest.raises(ValueError, match="conditional"):
        smoothed_by(run, offset="query")


def test_it_refuses_weights_that_changed(audit, world):
    (plugin := world.root / "mine.py").write_text(TOYS.read_text())
    audit(retriever=f"{plugin}:linear")
    plugin.write_text(TOYS.read_text().replace("seed=0", "seed=1"))
    with pytest.raises(ValueError, match="has changed"):
        smoothed_by(world.root / "run")


def test_it_refuses_a_change_that_no_hash_can_see(audit, world, monkeypatch):
    monkeypatch.setenv("TOY_SEED", "0")
    audit(retriever="hidden_weights")
    assert smoothed_by(world.root / "run").query_vector(world.root / "ref-0.png").shape == (24,)
    monkeypatch.setenv("TOY_SEED", "1")
    with pytest.raises(ValueError, match="has changed"):
        smoothed_by(world.root / "run")


def test_each_gallery_item_is_served_with_the_offset_that_was_certified(audit, world, monkeypatch):
    world.ask("a,item-00,same,item-05", "b,item-01,same,item-05")
    audit("--offset text --offset-steps 12", retriever="with_text")
    served, used = smoothed_by(world.root / "run"), []
    sample = NoisyFront.sample
    monkeypatch.setattr(NoisyFront, "sample", lambda front, *rest: used.append(front.offset) or sample(front, *rest))
    for i in (0, 1):
        served.query_vector(world.gallery / f"item-0{i}.png", "same", gallery_id=f"item-0{i}")
        assert np.array_equal(
            used[i], np.load(io.BytesIO(read_run(world.root / "run").blob(offset_name(i, 0.25, "text"))))
        )
    assert not np.allclose(*used)


def test_more_samples_agree_more_often(audit):
    tallies = [
        t
        for row in select(audit("--n 4000 --sigma 1 --k 1")["rankings"], retriever="smoothed")
        for t in row["agreement"]
    ]
    same = [sum(tally["same_top"] for tally in select(tallies, m=m)) for m in (8, 32, 128)]
    assert same[0] < same[1] <= same[2] <= sum(tally["trials"] for tally in select(tallies, m=128)) == 100


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_the_one_step_denoiser_equals_the_schedulers_own_estimate(tmp_path, prediction):
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks).eval()
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    denoiser, images = load_denoiser(f"diffusers:{tmp_path}", torch.device("cpu")), torch.rand(2, 3, 8, 8)
    step = 144  # where the noise is 0.5 times the signal: σ = 0.25 on the [0, 1] scale
    signal = scheduler.alphas_cumprod[step].sqrt()
    assert float((1 - signal**2).sqrt() / signal) == pytest.approx(0.5, abs=0.002)
    x_t = signal * (2 * images - 1)
    expected = scheduler.step(unet(x_t, step).sample, step, x_t).pred_original_sample
    torch.testing.assert_close(denoiser(images, 0.25), (expected + 1) / 2)
    assert [denoiser(torch.rand(1, 3, side, side), 0.25).shape[-1] for side in (6, 11)] == [6, 11]


def test_a_published_denoiser_removes_most_of_the_noise():
    try:
        denoiser = load_denoiser("diffusers:google/ddpm-cifar10-32", torch.device("cpu"))
    except InputError as error:
        pytest.skip(f"the hub refused it: {error}")
    clean = torch.linspace(0.1, 0.9, 32).expand(1, 3, 32, 32)
    assert (denoiser(clean + 0.25 * torch.randn(1, 3, 32, 32), 0.25) - clean).std() < 0.05


def test_the_callers_autocast_does_not_round_the_query_vector(audit, world, monkeypatch):
    audit()
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    run, path = world.root / "run", world.root / "ref-0.png"
    usual = smoothed_by(run).query_vector(path)
    with torch.autocast("cpu"):
        assert np.array_equal(smoothed_by(run).query_vector(path), usual)
