"""Sampling and bounding on a GPU, each beside its peer. All weights are random, which does not change the speed."""

import pytest
import torch
import transformers
from torch.nn.functional import normalize

from benchmarks.measuring import fastest
from benchmarks.sampling import B32, B32_GFLOP, DTYPES, SIGLIP_GFLOP, load, sampler
from certify.noise import NoisyFront, Stream
from cig_audit import certify_samples
from cig_core.batches import Batches
from cig_core.loading import choose_device
from cig_core.retriever import BoundQuery, Staged
from cig_core.students.voting import ARCHITECTURES, StudentNetwork

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

TOWER_SAMPLES, STUDENT_SAMPLES, STOCK_BATCH = 2048, 20_000, 256
SIDE = 8192  # of the square matrices whose product is the limit


@pytest.fixture(autouse=True)
def _float32_means_it():
    torch.manual_seed(0)
    choose_device("cuda")


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """The folder of an image tower, and the tower. The default configuration is B/16 at 224 pixels."""
    folder, tower = tmp_path_factory.mktemp("siglip"), transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
    tower.save_pretrained(folder)
    transformers.SiglipImageProcessor().save_pretrained(folder)
    return str(folder), tower.eval().requires_grad_(False).cuda()


def product(precision):
    matrix = torch.randn(SIDE, SIDE, dtype=DTYPES[precision], device="cuda")
    return lambda: [(matrix @ matrix).shape for _ in range(10)]


def against_product(gflop_a_second, seconds):
    best = 10 * 2 * SIDE**3 / 1e9 / seconds
    return f"{gflop_a_second / best:.0%} of a large matrix product ({best / 1000:.0f} TFLOP/s)"


def stock_sampler(tower, precision):
    x = torch.rand(3, 224, 224, device="cuda")

    def sample():
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
            for _ in range(TOWER_SAMPLES // STOCK_BATCH):
                tower(pixel_values=x + 0.25 * torch.randn(STOCK_BATCH, 3, 224, 224, device="cuda"))

    return sample


@pytest.mark.parametrize("precision", DTYPES)
def test_siglip_on_a_gpu(benchmark, note, siglip, precision):
    folder, tower = siglip
    ours = sampler(load(model=folder, precision=precision, device="cuda"), TOWER_SAMPLES)
    works = {"ours": ours, "stock": stock_sampler(tower, precision), "product": product(precision)}
    times = benchmark.pedantic(fastest, [3], works, rounds=1)
    rate = TOWER_SAMPLES / times["ours"]
    note(f"{rate:,.0f} images/s is {against_product(rate * SIGLIP_GFLOP, times['product'])}")
    note(f"that is {times['stock'] / times['ours']:.2f} times stock transformers")


@pytest.mark.parametrize("precision", DTYPES)
def test_vit_b_32_on_a_gpu(benchmark, note, precision):
    ours = sampler(load(**B32, precision=precision, device="cuda"), TOWER_SAMPLES)
    times = benchmark.pedantic(fastest, [3], {"ours": ours, "product": product(precision)}, rounds=1)
    rate = TOWER_SAMPLES / times["ours"]
    note(f"{rate:,.0f} images/s is {against_product(rate * B32_GFLOP, times['product'])}")


@pytest.mark.parametrize("precision", DTYPES)
def test_student_on_a_gpu(benchmark, note, siglip, precision):
    size, stream, indices = ARCHITECTURES["resnet18"].size, Stream.of("bench"), range(STUDENT_SAMPLES)
    query = BoundQuery(Staged(StudentNetwork("resnet18", 768).freeze(DTYPES[precision]).cuda()))
    x = torch.rand(3, size, size, device="cuda")
    front = NoisyFront(0.32, 0, Batches(Batches.size_for(size, x.device)))
    works = {
        "ours": lambda: front.sample(query, x, stream, indices),
        "noise": lambda: stream.gaussian(indices, tuple(x.shape), x.device),
        "stock": stock_sampler(siglip[1], precision),
    }
    times = benchmark.pedantic(fastest, [3], works, rounds=1)
    rate, stock_rate = STUDENT_SAMPLES / times["ours"], TOWER_SAMPLES / times["stock"]
    note(f"{rate:,.0f} samples/s is {rate / stock_rate:.0f} times stock SigLIP's {stock_rate:,.0f}")
    note(f"the noise alone takes {times['noise'] / times['ours']:.0%} of that time")


def test_quantile_on_a_gpu(benchmark, note):
    """A gallery of CIRCO's size. The peer is the same machine's processor, which must find the same radius."""
    gallery = normalize(torch.randn(123_403, 512))
    samples, radii = normalize(gallery[0] + 0.02 * torch.randn(10_000, 512)), {}

    def on(device):
        moved = samples.to(device), gallery.to(device)
        return lambda: radii.update({device: certify_samples(*moved, 0, sigma=1, k=5).radius})

    times = benchmark.pedantic(fastest, [2], {"cuda": on("cuda"), "cpu": on("cpu")}, rounds=1)
    assert radii["cuda"] == pytest.approx(radii["cpu"], abs=1e-9)
    note(f"{times['cuda']:.2f} s, against {times['cpu']:.2f} s on the processor")
