"""ViT-B/32 with random weights: how near sampling comes to the machine's limit, and to stock open_clip's loop."""

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.measuring import fastest
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from cig_audit.config.settings import SearchSettings
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.models.inversion.network import InversionNetwork
from cig_core.models.kernels import cpu_has_bf16
from cig_core.retriever import Request

GFLOP_AN_IMAGE = 8.8
CAPTION = "has two dogs on a sofa instead of one"
HAS_BF16 = cpu_has_bf16()


def sampler(count, **options):
    subject = AuditedRetriever.load(
        SearchSettings(model="ViT-B-32-quickgelu", pretrained="random", device="cpu", **options)
    )
    x = torch.rand(3, 224, 224)
    query = subject.behind_front(subject.model.bind(Request((CAPTION,), x)), 0.25)
    return lambda: NoisyFront(0.25, 0, subject.batches).sample(query, x, Stream.of("bench"), range(count))


def products(dtype, rows):
    x, weight = torch.randn(rows, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
    ways = {"torch": lambda: x @ weight.T}
    if dtype == torch.float32:
        ways["NumPy"] = lambda: x.numpy() @ weight.numpy().T
    if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        ways["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    # Each result is dropped at once: keeping them would time the page faults too, and flatter us.
    repeated = {name: lambda way=way: [way().shape for _ in range(30)] for name, way in ways.items()}
    return repeated, 30 * 2 * rows * 768 * 3072 / 1e9


@pytest.mark.parametrize(("precision", "dtype"), [("float32", torch.float32), ("bf16", torch.bfloat16)])
def test_share_of_the_matrix_product_rate(benchmark, note, precision, dtype):
    emulated = dtype == torch.bfloat16 and not HAS_BF16
    count, (ways, gflop) = 32 if emulated else 96, products(dtype, 400 if emulated else 1600)
    times = benchmark.pedantic(
        fastest, [2 if emulated else 4], {"ours": sampler(count, precision=precision), **ways}, rounds=1
    )
    rates, ours = {name: round(gflop / times[name]) for name in ways}, count / times["ours"]
    share = ours * GFLOP_AN_IMAGE / max(gflop / times[name] for name in ways)
    note(f"{ours:.1f} images/s is {share:.0%} of the best of {rates} GFLOP/s" + " (bf16 is emulated here)" * emulated)


@torch.no_grad()
def test_inversion_against_the_plain_loop(benchmark, note, tmp_path):
    network, precision = InversionNetwork(512, 2048, 512).eval(), "bf16" if HAS_BF16 else "float32"
    save_file(network.state_dict(), weights := tmp_path / "phi.safetensors")
    model, tokens = (
        open_clip.create_model("ViT-B-32-quickgelu").eval(),
        open_clip.tokenize(f"a photo of $ that {CAPTION}"),
    )

    def plain(batch):
        for _ in range(32 // batch):
            network(model.encode_image(torch.rand(3, 224, 224) + 0.25 * torch.randn(batch, 3, 224, 224)))
            model.encode_text(tokens.expand(batch, -1))

    works = {f"batch {batch}": lambda batch=batch: plain(batch) for batch in (8, 16, 32)}
    ours = sampler(64, composer="inversion", inversion_weights=weights, precision=precision)
    times = benchmark.pedantic(fastest, [2], {"ours": ours, **works}, rounds=1)
    rate, stock = 64 / times["ours"], 32 / min(times[name] for name in works)
    note(f"{rate:.1f} samples/s in {precision} is {rate / stock:.1f} times the plain loop's {stock:.1f}")
