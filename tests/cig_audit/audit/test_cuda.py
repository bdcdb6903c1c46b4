"""The CUDA path: on a GPU where there is one, and otherwise on a stand-in that checks where tensors lie."""

import numpy as np
import pytest
import torch
from scipy import stats

import cig_audit
from certify.noise import NoisyFront, Stream
from cig_core.batches import Batches
from cig_core.demo import FILES
from cig_core.retriever import BoundQuery
from tests.support.pretend_gpu import pretend_gpu
from tests.support.world import TOYS, radii, results, select

DEMO = ["--model", "demo", "--gallery", FILES / "gallery", "--queries", FILES / "queries.csv"]
LIGHT = "--subset 2 --n 200 --k 5 --attack-queries 1 --attack-steps 2 --attack-draws 2 --attack-samples 64"

only_on_a_real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_the_stand_in_refuses_what_cuda_refuses():
    with pretend_gpu():
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        assert [each.device.type for each in (there[1:] * here.sum(), there.cpu(), here.to(there))] == [
            "cuda",
            "cpu",
            "cuda",
        ]
        for wrong in (lambda: there + here, lambda: here[there > 0], there.numpy, lambda: np.asarray(there)):
            with pytest.raises((RuntimeError, TypeError), match=r"device|CUDA"):
                wrong()


@pytest.mark.parametrize(
    "flags",
    [
        "--composer sum --offset none --offset text --offset query --offset-steps 2 --promote bag-red-plain",
        "--composer text --attack none",
        "--composer image --pixels 8bit --precision bf16",
        "--composer inversion --stop-at-radius 0.05",
        "--composer cig --subset 1 --n 20 --batch-size 32 --attack-radius 1 --attack-linf 1",
        "--composer cig-frozen --fusion token",
        "--composer cig-frozen --fusion image --base sum",
    ],
)
def test_audits_of_the_demo_model(cli, tmp_path, with_gpu, flags):
    """The plain retriever ranks as on the CPU. The devices draw other noise, so radii agree within sampling error."""
    with with_gpu():
        ran = cli("run --device cuda", DEMO, LIGHT, flags, "--out", tmp_path / "cuda")
    assert ran.code == 0, ran.err
    unattacked = flags.replace("--promote bag-red-plain", "")
    assert cli("run --device cpu", DEMO, LIGHT, unattacked, "--attack none --out", tmp_path / "cpu").code == 0
    there, here = results(tmp_path / "cuda"), results(tmp_path / "cpu")
    assert there["provenance"]["device"] == "cuda"
    assert "not-run" not in {attack["outcome"] for attack in there["attacks"]}
    plain = [[row["rank"] for row in select(each["rankings"], retriever="plain")] for each in (there, here)]
    assert plain[0] == plain[1]
    assert radii(there, offset="none") == pytest.approx(radii(here, offset="none"), abs=0.25 * 0.4)


@pytest.mark.parametrize("retriever", ["movable", "with_text", "black_box", "ranker"])
def test_plugins_get_the_radii_of_the_cpu_within_sampling_error(audit, world, monkeypatch, with_gpu, retriever):
    """Only the first can take images that lie on a GPU."""
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    world.ask("a,ref-0.png,x,item-00", "b,ref-0.png,y,item-00|item-01", "c,ref-2.png,z,")
    flags = ("--n 2000 --k 1 --denoiser", [f"{TOYS}:halving_denoiser"])
    attacks = "--attack minimal --attack-queries 1 --attack-steps 1 --attack-draws 1 --attack-requests 60"
    here = radii(audit(*flags, "--device cpu", retriever=retriever, out="cpu"))
    with with_gpu():
        there = radii(audit(*flags, attacks, "--attack-samples 64 --device cuda", retriever=retriever, out="cuda"))
    assert there != here  # the devices draw different noise
    assert there == pytest.approx(here, abs=0.25 * 0.4)


def test_files_are_attacked_through_a_plugins_own_preprocess(audit, world, gpu):
    flags = "--attack pgd --no-certify --k 1 --subset 1 --attack-steps 2 --threat upload --threat gallery --device cuda"
    attacks = audit(flags, retriever="movable_with_preprocess")["attacks"]
    assert {each["threat"] for each in attacks} == {"upload", "gallery"}
    assert {each["outcome"] for each in attacks} <= {"held", "broken"}


def test_a_plugin_that_is_half_on_the_gpu_is_told_the_remedy(cli, world, gpu):
    ran = cli("run --device cuda", world.flags("half_movable"))
    assert (ran.code, "--device cpu" in ran.err) == (2, True), ran.err


def test_scores_and_samples_stay_on_the_device(cli, tmp_path):
    with pretend_gpu() as gpu:
        assert cli("demo --composer sum --subset 1 --n 5000 --attack none --device cuda --out", tmp_path).code == 0
    assert {shape for shape in gpu.downloads if 5000 in shape} == {(5000,)}  # the target's rank in each sample


def test_verifying_serving_evaluating_and_searching(cli, tmp_path, gpu):
    assert cli("run", DEMO, LIGHT, "--attack none --offset text --offset-steps 2 --out", tmp_path).code == 0
    assert (ran := cli("verify", tmp_path)).code == 0, ran.err + ran.out
    vector = cig_audit.SmoothedRetriever(tmp_path).query_vector(FILES / "gallery" / "bag-red-plain.png", "is blue")
    assert np.linalg.norm(vector) == pytest.approx(1)
    scores, found = (
        [cli(command, "--model demo --composer cig --json --device", device).json() for device in ("cuda", "cpu")]
        for command in ("evaluate --subset 2", "search --reference bag-red-plain --text blue --top 1")
    )
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert found[0][0] == pytest.approx(found[1][0], abs=1e-3)


@pytest.mark.parametrize("method", ["quantile", "text-margin", "retrievalguard", "vote"])
def test_own_samples_give_the_cpus_radius(gpu, method):
    gallery, text = torch.randn(300, 16), 0.1 * torch.randn(16)
    samples = gallery[0] + 0.3 * torch.randn(2000, 16)
    here, there = (
        cig_audit.certify_samples(each, gallery.numpy(), 0, sigma=1, k=3, text=text, method=method).radius
        for each in (samples, samples.to("cuda"))
    )
    assert there == pytest.approx(here, abs=1e-9)
    assert here > 0


@only_on_a_real_gpu
@pytest.mark.parametrize("side", [9, 64, 224, 512])
def test_the_gpus_noise_is_normal_and_independent_of_the_split(gpu, side):
    """CUDA lays its threads out by the tensor's size, so each size is another case."""
    stream, count, shape, device = Stream.of("test"), 300, (3, side, side), torch.device("cuda")
    whole = stream.gaussian(range(count), shape, device)
    parts = [stream.gaussian(part, shape, device) for part in (range(7), range(7, 8), range(8, count))]
    assert torch.equal(whole, torch.cat(parts))
    rows = whole.flatten(1).double()
    assert stats.kstest(rows.flatten()[:: side // 9].cpu()[:2_000_000], "norm").pvalue > 1e-3
    far = int((rows.abs() > 3.5).sum())
    assert stats.binomtest(far, rows.numel(), 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    between_rows = torch.corrcoef(rows) - torch.eye(count, device=device)
    assert between_rows.abs().max() < 5.5 / rows.shape[1] ** 0.5  # 5.5 standard errors
    along_one_direction = rows.sum(dim=1) / rows.shape[1] ** 0.5  # has another variance if a row's values are related
    assert stats.kstest(along_one_direction.cpu(), "norm").pvalue > 1e-3


@only_on_a_real_gpu
def test_the_batch_shrinks_when_the_gpus_memory_runs_out(gpu):
    """Each image claims a tenth of the card, so no batch above 9 can fit."""
    tenth = torch.cuda.mem_get_info()[1] // 10

    def greedy(images, _):
        if len(images) > 9:
            torch.empty(len(images) * tenth, dtype=torch.uint8, device="cuda")
        return images.flatten(1)

    x, front = torch.rand(3, 2, 2, device="cuda"), NoisyFront(1.0, 0, Batches(64))
    drawn = front.sample(BoundQuery(greedy), x, Stream.of("test"), range(100))
    noisy, _ = front.copies(x, Stream.of("test"), range(100))
    assert front.batches.size == 8
    torch.testing.assert_close(drawn, torch.nn.functional.normalize(noisy.flatten(1)))
