"""The checks before a run, on retrievers that are sound but awkward."""

import numpy as np
import pytest
from PIL import Image

from tests.support.world import TOYS, radii

PLUGINS = """
import torch
from tests.support.toys import Linear


class Cramped(Linear):
    most = 5

    def embed_gallery(self, images):
        if len(images) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().embed_gallery(images)


class TooLarge(Cramped):
    most = 0


class NearNames:
    image_size = 8

    def search(self, images, text, k):
        return [["ITEM-01", "green", "item-01"][:k] for _ in images]
"""


def plugin(world, name):
    (world.root / "awkward.py").write_text(PLUGINS)
    return f"{world.root / 'awkward.py'}:{name}"


def test_the_batch_halves_when_memory_runs_out_in_the_checks(audit, cli, world):
    world.ask("a,ref-1.png,x,item-01")
    found = radii(audit("--batch-size 256", retriever=plugin(world, "Cramped")))
    assert any(found)
    assert found == pytest.approx(radii(audit(out="roomy")), abs=1e-5)
    ran = cli("run", world.flags(plugin(world, "TooLarge"), "none"))
    assert (ran.code, "one picture does not fit in memory" in ran.err) == (2, True)


def test_an_id_that_only_resembles_the_target_is_a_rival(audit, world):
    world.ask("a,ref-1.png,x,item-01")
    results = audit("--k 1 --k 3", retriever=plugin(world, "NearNames"))
    assert [any(radii(results, method="vote", k=k)) for k in (1, 3)] == [False, True]
    assert not any(radii(audit("--k 1", retriever=plugin(world, "NearNames"), out="top")))


def test_a_transparent_reference_beside_an_index_alone_names_the_background(cli, world):
    np.save(vectors := world.root / "vectors.npy", np.eye(2, 24, dtype=np.float32))
    (ids := world.root / "ids.txt").write_text("a\nb")
    Image.new("RGBA", (8, 8), (200, 0, 0, 0)).save(reference := world.root / "clear.png")
    ran = cli("search", "--retriever", f"{TOYS}:linear", "--index", vectors, "--ids", ids, "--reference", reference)
    assert (ran.code, "--background" in ran.err) == (0, True)
