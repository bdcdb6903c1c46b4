"""A user's own index in place of embedding the gallery."""

import faiss
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

from cig_core.data.preprocessing import to_tensor
from tests.support import toys
from tests.support.world import radii, select


@pytest.fixture
def vectors(world):
    files = sorted(world.gallery.iterdir(), reverse=True)
    (world.root / "ids.txt").write_text("".join(f"{file.stem}\r\n" for file in files))
    embedded = toys.Linear().embed_gallery(torch.stack([to_tensor(Image.open(file)) for file in files]))
    return torch.nn.functional.normalize(embedded).numpy()


def stored(world, vectors, kind, metric=faiss.METRIC_INNER_PRODUCT):
    path = world.root / f"index.{kind if kind in ('npy', 'safetensors') else 'faiss'}"
    if kind == "npy":
        np.save(path, vectors)
    elif kind == "safetensors":
        save_file({"vectors": vectors}, path)
    else:
        index = faiss.index_factory(vectors.shape[1], kind, metric)
        index.train(vectors)
        index.add_with_ids(vectors, 100 + np.arange(12)) if "IDMap" in kind else index.add(vectors)
        faiss.write_index(index, str(path))
    return ["--index", path, "--ids", world.root / "ids.txt"]


@pytest.mark.parametrize("kind", ["npy", "safetensors", "Flat", "IDMap,Flat", "HNSW4,Flat", "SQ8"])
def test_an_index_gives_the_same_certificates(audit, world, vectors, kind):
    assert radii(audit(stored(world, vectors, kind))) == pytest.approx(radii(audit(out="embedded")), abs=1e-5)


def test_an_index_needs_no_images(audit, cli, world, vectors):
    assert cli("run", world.flags()[2:], stored(world, vectors, "Flat", faiss.METRIC_L2)).code == 0
    assert radii(world.results()) == pytest.approx(radii(audit(out="embedded")), abs=1e-5)
    assert "only compressed vectors" in cli("run", world.flags(out="other")[2:], stored(world, vectors, "SQ8")).err


def test_an_approximate_index_is_compared_with_exact_search(audit, world, vectors):
    content = audit(stored(world, vectors, "IVF6,Flat"), "--k 1 --k 12")  # it looks in one list of six
    assert [row["index_agrees"]["12"] for row in select(content["rankings"], retriever="plain")] == [False] * 4
    assert "Agrees with exact search" in (world.root / "run" / "report.html").read_text()
    content = audit(stored(world, vectors, "IVF1,Flat"), "--k 12", out="whole")
    assert all(row["index_agrees"]["12"] for row in select(content["rankings"], retriever="plain"))


@pytest.mark.parametrize(
    ("change", "kind", "metric", "message"),
    [
        (lambda v: v[::-1].copy(), "npy", None, "disagrees with the model"),
        (lambda v: v[:11], "npy", None, "12 ids, but the index has 11"),
        (lambda v: v[:, :5].copy(), "npy", None, "dimension 5"),
        (lambda v: v[0], "npy", None, "one (items, d) array"),
        (lambda v: v * np.float32("nan"), "npy", None, "NaN"),
        (lambda v: 2 * v, "Flat", faiss.METRIC_INNER_PRODUCT, "assume cosine"),
        (lambda v: v, "Flat", faiss.METRIC_L1, "assume cosine"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(cli, world, vectors, change, kind, metric, message):
    ran = cli("run", world.flags(), stored(world, change(vectors), kind, metric))
    assert (ran.code, message in ran.err) == (2, True), ran.err
