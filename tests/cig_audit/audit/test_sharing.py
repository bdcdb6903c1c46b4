"""Queries that share a reference share the image tower's work, and nothing else."""

import pytest
import torch

from certify.noise import NoisyFront, SharedStage
from cig_core.batches import Batches
from cig_core.demo import FILES
from cig_core.models.encoders import Encoder
from cig_core.retriever import BoundQuery, Staged
from tests.support.world import TOYS, radii, results

ASKED = {
    "red": "dress-blue-plain,is red,dress-red-plain",
    "either": "dress-blue-plain,is green,dress-green-plain|dress-green-ribbed",
    "other": "boot-blue-plain,is red,boot-red-plain",
}


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Audits some of the queries, and gives the results and the number of images that the tower saw."""
    seen, encode = [], Encoder.encode_image
    monkeypatch.setattr(Encoder, "encode_image", lambda self, images: seen.append(len(images)) or encode(self, images))

    def run(names, *flags):
        queries, out = tmp_path / "queries.csv", tmp_path / "-".join(names)
        queries.write_text("\n".join(["id,reference,text,target", *(f"{name},{ASKED[name]}" for name in names)]))
        seen.clear()
        data = ["--gallery", FILES / "gallery", "--queries", queries, "--out", out]
        ran = cli("run --model demo --attack none --n 130", data, *flags)
        assert ran.code == 0, ran.err
        return results(out), sum(seen)

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ["--composer sum --sigma 0.12 --sigma 0.25 --offset none --offset query --offset-steps 3 --pixels 8bit"],
        ["--composer inversion --stop-at-radius 0.1"],
        ["--composer cig-frozen"],
        ["--denoiser", [f"{TOYS}:halving_denoiser"]],
    ],
)
def test_results_are_those_of_each_query_alone(run, flags):
    together, _ = run(list(ASKED), *flags)
    assert any(radii(together))
    for name in ASKED:
        assert radii(together, query=name) == pytest.approx(radii(run([name], *flags)[0]), abs=1e-6)


def test_the_tower_runs_once_for_one_reference(run):
    (_, shared), (_, apart) = (run([first, "either"], "--composer inversion --n 2000") for first in ("red", "other"))
    assert 2000 < shared < 4000 < apart


def test_the_oldest_samples_go_when_the_store_is_full():
    calls = []
    query = BoundQuery(Staged(lambda images: calls.append(len(images)) or images.flatten(1)))
    shared, smoothing = SharedStage(most_bytes=2 * 10 * 12 * 4), NoisyFront(0.25, 0, Batches(10))
    images, drawn = torch.rand(3, 3, 2, 2), []
    for which in (0, 1, 0, 2, 1, 0):
        calls.clear()
        shared.sample(query, smoothing, images[which], "bound", range(10))
        drawn.append(sum(calls))
    assert drawn == [10, 10, 0, 10, 0, 10]
