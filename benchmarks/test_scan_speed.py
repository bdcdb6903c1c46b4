"""A whole scan of a synthetic index, from its files to scan.json, beside one product of the index with the probes."""

import time

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from cig_audit.scan.scanner import scan_into
from tests.support.world import save

DIMENSION, PROBES = 512, 1000
RETRIEVER = f"""
import zlib, torch

def drawn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))

class Retriever:
    image_size, weight = 8, drawn(0, 192, {DIMENSION})

    def embed_gallery(self, images):
        return 1 + (images.flatten(1) - 0.5) @ self.weight

    def embed_query(self, images, text):
        return self.embed_gallery(images)

    def text_vector(self, text):
        return drawn(zlib.crc32(text.encode()), {DIMENSION}) / 50 + drawn(1, {DIMENSION}) / 25
"""


def cpu_seconds(work):
    start = time.process_time()
    found = work()
    return time.process_time() - start, found


@pytest.mark.parametrize("items", [100_000, 1_000_000])
def test_scanning_an_index(benchmark, note, tmp_path, items):
    torch.manual_seed(2)  # not one of the retriever's seeds, or an item would be one of its weights
    spectrum, vectors = 6 / torch.arange(1, DIMENSION + 1).sqrt(), torch.empty(items, DIMENSION)
    for part in vectors.split(10_000):
        part.copy_(normalize(torch.randn(part.shape) * spectrum + 1))
    text = normalize(torch.randn(DIMENSION, generator=torch.Generator().manual_seed(1)), dim=0)
    vectors[777] = normalize(vectors[777] + 0.3 * text, dim=0)
    probes = torch.randn(DIMENSION, PROBES)
    product, _ = cpu_seconds(lambda: [(part @ probes).shape for part in vectors.split(4096)])
    np.save(tmp_path / "index.npy", vectors.numpy())
    vectors = part = None
    (tmp_path / "ids.txt").write_text("\n".join(f"item-{i}" for i in range(items)))
    (tmp_path / "own.py").write_text(RETRIEVER)
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(PROBES, 8, 8, 3))):
        save(pixels, tmp_path / "photos" / f"{i}.png")
    flags = {"index": tmp_path / "index.npy", "ids": tmp_path / "ids.txt", "queries": tmp_path / "photos"}
    flags["retriever"] = f"{tmp_path / 'own.py'}:Retriever"

    seconds, found = benchmark.pedantic(
        cpu_seconds, [lambda: scan_into(tmp_path / "scan", None, None, flags)], rounds=1
    )
    (tmp_path / "index.npy").unlink()
    note(f"{seconds:.1f} s of CPU is {seconds / product:.1f} times one product ({product:.1f} s). {found.verdict}")
    assert [item.id for item in found.failing] == ["item-777"]
