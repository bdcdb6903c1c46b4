"""How near sampling comes to the machine's limit, and to the libraries' own code: SigLIP, and a random ViT-B/32."""

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.measuring import fastest
from benchmarks.sampling import B32, B32_GFLOP, CAPTION, DTYPES, PRODUCTS_GFLOP, SIGLIP_GFLOP, load, products, sampler
from cig_core.models.inversion import InversionNetwork
from cig_core.models.kernels import cpu_has_bf16
from tests.support.siglip import SIGLIP, stock_siglip


@pytest.fixture(params=DTYPES)
def precision(request):
    if request.param == "bf16" and not cpu_has_bf16():
        pytest.skip("this processor has no bf16")
    return request.param


def autocast(precision):
    return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")


def against_products(gflop_a_second, times, ways):
    rates = {name: PRODUCTS_GFLOP / times[name] for name in ways}
    listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
    return f"{gflop_a_second / max(rates.values()):.0%} of the best matrix product ({listed} GFLOP/s)"


def test_siglip(benchmark, note, precision):
    stock, ours = stock_siglip(), load(model=SIGLIP, precision=precision)
    ways, count = products(DTYPES[precision]), 8 * torch.get_num_threads()
    images, image = torch.rand(4, 3, 224, 224), torch.rand(1, 3, 224, 224, requires_grad=True)

    def stock_embedding(pixels):
        with autocast(precision):
            return stock.get_image_features(2 * pixels - 1).pooler_output

    works = {
        "ours": sampler(ours, count),
        "stock": lambda: stock_embedding(images),
        "our gradient": lambda: torch.autograd.grad(ours.plain.encoder.encode_image(image).sum(), image),
        "stock gradient": lambda: torch.autograd.grad(stock_embedding(image).sum(), image),
    }
    times = benchmark.pedantic(fastest, [3], works | ways, rounds=1)
    rate, stock_rate = count / times["ours"], len(images) / times["stock"]
    note(f"{rate:.1f} images/s is {against_products(rate * SIGLIP_GFLOP, times, ways)}")
    note(f"that is {rate / stock_rate:.1f} times stock transformers' {stock_rate:.1f}")
    gain = times["stock gradient"] / times["our gradient"]
    note(f"{1 / times['our gradient']:.1f} gradients/s is {gain:.1f} times stock")


def test_vit_b_32(benchmark, note, precision):
    ways, count = products(DTYPES[precision]), 32 * torch.get_num_threads()
    works = {"ours": sampler(load(**B32, precision=precision), count)}
    times = benchmark.pedantic(fastest, [3], works | ways, rounds=1)
    rate = count / times["ours"]
    note(f"{rate:.1f} images/s is {against_products(rate * B32_GFLOP, times, ways)}")


@torch.no_grad()
def test_inversion_against_the_plain_loop(benchmark, note, tmp_path, precision):
    network, count, plain_count = InversionNetwork(512, 2048, 512).eval(), 32 * torch.get_num_threads(), 16
    save_file(network.state_dict(), weights := tmp_path / "phi.safetensors")
    model, tokens = open_clip.create_model(B32["model"]).eval(), open_clip.tokenize(f"a photo of $ that {CAPTION}")

    def plain(batch):
        with autocast(precision):
            for _ in range(plain_count // batch):
                network(model.encode_image(torch.rand(3, 224, 224) + 0.25 * torch.randn(batch, 3, 224, 224)))
                model.encode_text(tokens.expand(batch, -1))

    loops = {f"batch {batch}": lambda batch=batch: plain(batch) for batch in (8, 16)}
    ours = sampler(load(**B32, composer="inversion", inversion_weights=weights, precision=precision), count)
    times = benchmark.pedantic(fastest, [2], {"ours": ours} | loops, rounds=1)
    rate, stock_rate = count / times["ours"], plain_count / min(times[name] for name in loops)
    note(f"{rate:.1f} samples/s is {rate / stock_rate:.1f} times stock open_clip's {stock_rate:.1f}")
