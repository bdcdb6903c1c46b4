"""Whole requests over HTTP on the loopback: guarded SigLIP beside stock transformers, and the memory of a long run.

SigLIP needs the pictures of examples/shoes.toml, or CIG_AUDIT_SAMPLES, and two students of it: an mlp in the folder
that CIG_AUDIT_MLP names, and a voting one in CIG_AUDIT_STUDENT. Times are CPU time, the client's included.
"""

import csv
import io
import os
import time
from contextlib import ExitStack
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from benchmarks.measuring import megabytes
from certify.voting import Voting
from cig_audit import ServedRetriever
from cig_audit.audit.runner import audit
from cig_audit.settings.plans import demo_plan, run_plan
from cig_core.data.gallery import scan
from cig_core.demo import FILES
from cig_core.loading import load_model
from cig_core.spec import ModelSpec
from tests.support.serving import post, serving
from tests.support.world import ROOT

SIGLIP, K, KEEP, TEXT_WEIGHT = "google/siglip-base-patch16-224", 10, 3, 3
SHOES = Path(os.environ.get("CIG_AUDIT_SAMPLES", ROOT / "examples")) / "shoes"
SMALL_AUDIT = {"n": 16, "subset": 1, "attack": "none", "serve_requests": 1}
REQUESTS = int(os.environ.get("CIG_AUDIT_REQUESTS", 12))  # of each kind


@pytest.fixture(scope="module")
def requests():
    """The benchmark's own, in a seeded order: (upload, text, reference)."""
    with (SHOES / "queries.csv").open(encoding="utf-8") as file:
        rows = list({row["text"]: row for row in csv.DictReader(file)}.values())
    gallery = scan(SHOES / "gallery")
    chosen = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]
    return [(gallery.pictures[gallery.find(row["reference"])].path, row["text"], row["reference"]) for row in chosen]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives a retriever for the student in a variable. All share one loaded SigLIP."""

    def retriever(variable, **flags):
        if not (student := os.environ.get(variable)):
            pytest.skip(f"{variable} does not name a student of SigLIP")
        run = tmp_path_factory.mktemp("siglip") / "run"
        usual = {"model": SIGLIP, "text_weight": TEXT_WEIGHT, "k": [K], "hardened": student, "out": run}
        data = {"gallery": SHOES / "gallery", "queries": SHOES / "queries.csv"}
        audit(run_plan(None, usual | data | flags, table=SMALL_AUDIT).runs[0], report=False)
        return ServedRetriever(run)

    siglip = cache(lambda: load_model(ModelSpec(model=SIGLIP, text_weight=TEXT_WEIGHT)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cig_audit.pipeline.models.load_model", lambda settings: siglip())
        yield cache(retriever)


@pytest.fixture(scope="module")
def stock():
    return StockSearch()


class StockSearch:
    """One plain request as the model's card writes it, in this process and with no HTTP."""

    def __init__(self):
        self.model, self.processor = AutoModel.from_pretrained(SIGLIP), AutoProcessor.from_pretrained(SIGLIP)

    @torch.inference_mode()
    def __call__(self, gallery, upload, text, reference):
        picture = Image.open(io.BytesIO(upload)).convert("RGB")
        output = self.model(**self.processor(text=[text], images=picture, padding="max_length", return_tensors="pt"))
        (gallery @ (output.image_embeds[0] + TEXT_WEIGHT * output.text_embeds[0])).topk(K + 1).indices.tolist()


def vectors_of(retriever):
    return torch.from_numpy(retriever._gallery.catalogue.vectors)


def over_http(client, upload, text, reference, certify="true", ending=""):
    """SigLIP's tokenizer drops punctuation, so an `ending` makes the same text one that the server has not seen."""
    answer = post(client, upload, text=text + ending, exclude=reference, certify=certify).json()
    assert (len(answer["results"]), answer["deployed_problem"]) == (K, None)
    return answer


def compared(note, searches, requests):
    """Each search's mean time over the peer's. They take turns, and the first round only warms up."""
    times, answers = ({name: [] for name in searches} for _ in range(2))
    for path, text, reference in requests:
        for name, search in searches.items():
            start = time.process_time()
            answers[name].append(search(path.read_bytes(), text, reference))
            times[name].append(1000 * (time.process_time() - start))
    peer = np.mean(times.pop("stock")[1:])
    note(f"stock transformers: {peer:.0f} ms, over {len(requests) - 1} requests on {torch.get_num_threads()} thread(s)")
    ratios = {name: np.mean(each[1:]) / peer for name, each in times.items()}
    for name, ratio in ratios.items():
        copies = np.mean([answer["copies"] for answer in answers[name][1:]])
        proved = np.mean([sum((each.get("steps") or 0) >= 1 for each in one["results"]) for one in answers[name][1:]])
        note(
            f"{name}: {ratio * peer:.0f} ms, {ratio:.2f} times (slowest {max(times[name][1:]) / peer:.2f}); "
            f"{copies:.1f} copies; {proved:.1f} results proved at one step"
        )
    return ratios


def mlp_searches(stack, served, **flags):
    retrievers = served("CIG_AUDIT_MLP", keep=KEEP, **flags), served("CIG_AUDIT_MLP", **flags)
    guarded, alone = (partial(over_http, stack.enter_context(serving(retriever))) for retriever in retrievers)
    return {"guarded by the mlp, with its proof": guarded, "the mlp alone": alone, "the same, text seen before": alone}


def vote_searches(stack, served, **flags):
    guarded = partial(over_http, stack.enter_context(serving(served("CIG_AUDIT_STUDENT", keep=KEEP, **flags))))
    return {"guarded by the vote": partial(guarded, certify="false"), "with its proof": partial(guarded, ending=".")}


def test_guarded_requests_against_a_stock_one(benchmark, note, served, stock, requests):
    with ExitStack() as stack:
        searches = mlp_searches(stack, served) | vote_searches(stack, served)
        searches["stock"] = partial(stock, vectors_of(served("CIG_AUDIT_MLP")))
        ratios = benchmark.pedantic(compared, [note, searches, requests[: REQUESTS + 1]], rounds=1)
    assert max(ratios["guarded by the mlp, with its proof"], ratios["guarded by the vote"]) <= 1.3
    assert (ratios["the same, text seen before"] <= 0.25, ratios["with its proof"] <= 3.5) == (True, True)


def test_a_vote_that_stays_open_to_the_last_copy(benchmark, note, served, stock, requests, monkeypatch):
    """No attacker can make it draw more. Here no look but the last can stop it."""
    with ExitStack() as stack:
        searches = vote_searches(stack, served)
        searches["stock"] = partial(stock, vectors_of(served("CIG_AUDIT_STUDENT", keep=KEEP)))
        poll, floors = Voting.poll, Voting.floors

        def kept_open(voting, draw, k):
            with monkeypatch.context() as patch:
                patch.setattr(Voting, "floors", lambda voting, k: floors(voting, k)[-1:])
                return poll(voting, draw, k)

        monkeypatch.setattr(Voting, "poll", kept_open)
        benchmark.pedantic(compared, [note, searches, requests[-3:]], rounds=1)


def test_ten_times_the_gallery(benchmark, note, served, stock, requests, tmp_path):
    """Each further item lies between two real ones, so that the proofs have near rivals."""
    real, names = vectors_of(served("CIG_AUDIT_MLP")), scan(SHOES / "gallery").ids
    pairs = torch.randint(len(real), (2, 9 * len(real)), generator=torch.Generator().manual_seed(0))
    vectors = torch.cat([real, torch.nn.functional.normalize(real[pairs[0]] + 0.5 * real[pairs[1]])])
    np.save(index := tmp_path / "vectors.npy", vectors.numpy())
    (ids := tmp_path / "ids.txt").write_text("\n".join([*names, *(f"more-{n}" for n in range(9 * len(real)))]))
    (queries := tmp_path / "queries.csv").write_text(f"id,reference,text,target\nq,{requests[0][0]},red,{names[0]}\n")
    flags = {"gallery": None, "index": index, "ids": ids, "queries": queries}
    with ExitStack() as stack:
        searches = mlp_searches(stack, served, **flags) | vote_searches(stack, served, **flags)
        searches["stock"] = partial(stock, vectors)
        benchmark.pedantic(compared, [note, searches, requests[: REQUESTS // 2 + 1]], rounds=1)


def test_memory_over_many_requests(benchmark, note, tmp_path):
    audit(demo_plan(SMALL_AUDIT | {"composer": "sum", "out": tmp_path / "run"}).runs[0], report=False)
    uploads = cycle(path.read_bytes() for path in sorted((FILES / "gallery").iterdir()))
    texts = (f"is yellow, and costs {number}" for number in count())

    def held_after_each_thousand(client):
        held = []
        for _ in range(10):
            for upload in islice(uploads, 1000):
                post(client, upload, text=next(texts)).raise_for_status()
            held.append(megabytes("VmRSS"))
        return held

    with serving(ServedRetriever(tmp_path / "run")) as client:
        held = benchmark.pedantic(held_after_each_thousand, [client], rounds=1)
    note(f"MB after each 1,000 of 10,000 requests, client included: {', '.join(f'{each:.0f}' for each in held)}")
    assert held[-1] - held[0] < 50
