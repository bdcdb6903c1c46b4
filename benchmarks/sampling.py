"""The product's sampling loop, and the matrix products that it is measured against."""

import torch

from certify.noise import Stream
from cig_audit.pipeline.base import TextReader
from cig_audit.pipeline.models import Models
from cig_audit.settings.reading import validated
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec

CAPTION = "has two dogs on a sofa instead of one"
B32 = {"model": "ViT-B-32-quickgelu", "pretrained": "random"}
SIGLIP_GFLOP, B32_GFLOP = 35, 8.8  # for one image
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}

_ROWS, _WIDTH = 1600, 768
_LARGE_PRODUCTS = 10
PRODUCTS_GFLOP = _LARGE_PRODUCTS * 2 * _ROWS * _WIDTH * 4 * _WIDTH / 1e9


def load(device="cpu", **options):
    return Models.load(PipelineSpec.of(validated(Settings, {"device": device, **options})))


def sampler(retriever, count):
    """Draws `count` samples of one query, noise included."""
    x = torch.rand(3, 224, 224, device=retriever.plain.device)
    query = TextReader(retriever).smoothed((CAPTION,))
    return lambda: retriever.front(0.25).sample(query, x, Stream.of("bench"), range(count))


def products(dtype):
    """Ways to do PRODUCTS_GFLOP: a transformer's largest product by each library, and one that stays in the cache."""
    x, weight = torch.randn(_ROWS, _WIDTH, dtype=dtype), torch.randn(4 * _WIDTH, _WIDTH, dtype=dtype)
    ways = {
        "torch": _repeated(lambda: x @ weight.T, _LARGE_PRODUCTS),
        "oneDNN": _repeated(_by_onednn(x, weight), _LARGE_PRODUCTS),
        "oneDNN in cache": _repeated(_by_onednn(x[: _ROWS // 2], weight[:_WIDTH]), 8 * _LARGE_PRODUCTS),
    }
    if dtype == torch.float32:
        ways["NumPy"] = _repeated(lambda: x.numpy() @ weight.numpy().T, _LARGE_PRODUCTS)
    return ways


def _by_onednn(x, weight):
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    return lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def _repeated(product, times):
    # Each result is dropped at once: keeping them would time the page faults too, and flatter us.
    return lambda: [product().shape for _ in range(times)]
