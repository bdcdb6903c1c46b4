"""Whole requests over HTTP on the loopback: hardened SigLIP beside stock transformers, and the memory of a long run.

SigLIP needs the photos of examples/grocery.toml, and a student of it in the folder that CIG_AUDIT_STUDENT names.
"""

import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, cycle, islice

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from benchmarks.measuring import megabytes
from cig_audit import ServedRetriever
from cig_audit.config.plans import demo_plan, run_plan
from cig_audit.execute.runner import audit
from cig_core.demo import FILES
from cig_core.models.kernels import cpu_has_bf16
from tests.support.serving import post, serving
from tests.support.world import ROOT

SIGLIP, GROCERY = "google/siglip-base-patch16-224", ROOT / "examples" / "grocery"
SMALL_AUDIT = {"n": 100, "subset": 1, "attack": "none"}
TEXTS = (f"is yellow, and costs {number}" for number in count())  # never the same, so that no cache helps


@pytest.fixture(scope="module")
def siglip_server(tmp_path_factory):
    if not (student := os.environ.get("CIG_AUDIT_STUDENT")):
        pytest.skip("CIG_AUDIT_STUDENT does not name a student of SigLIP")
    run = tmp_path_factory.mktemp("siglip") / "run"
    flags = SMALL_AUDIT | {"hardened": student, "serve_samples": 64, "out": run}
    audit(run_plan(GROCERY.with_suffix(".toml"), flags).runs[0], report=False)
    with serving(ServedRetriever(run)) as client:
        yield client


@pytest.fixture(scope="module")
def photos():
    return [path.read_bytes() for path in sorted((GROCERY / "dataset" / "test").rglob("*.jpg"))[:200]]


class StockSearch:
    """One plain request as the model's card writes it, in this process and with no HTTP."""

    def __init__(self, dtype):
        self.model = AutoModel.from_pretrained(SIGLIP, dtype=dtype)
        self.processor = AutoProcessor.from_pretrained(SIGLIP)
        self.gallery = torch.nn.functional.normalize(torch.randn(81, 768, dtype=dtype))

    @torch.inference_mode()
    def __call__(self, upload, text):
        picture = Image.open(io.BytesIO(upload)).convert("RGB")
        inputs = self.processor(text=[text], images=picture, padding="max_length", return_tensors="pt")
        output = self.model(**inputs.to(self.model.dtype))
        return (self.gallery @ (output.image_embeds[0] + 2 * output.text_embeds[0])).topk(5).indices.tolist()


def served(client, upload, text):
    assert len(post(client, upload, text=text).json()["results"]) == 5


def milliseconds(search, upload, text):
    start = time.perf_counter()
    search(upload, text)
    return 1000 * (time.perf_counter() - start)


def medians(searches, uploads):
    """They take turns, so that a busy spell on the machine hits all alike. The first round warms up."""
    rounds = [[milliseconds(search, upload, next(TEXTS)) for search in searches.values()] for upload in uploads]
    return dict(zip(searches, np.median(rounds[1:], axis=0), strict=True))


def as_a_phone_takes_it(upload):
    file = io.BytesIO()
    Image.open(io.BytesIO(upload)).resize((4000, 3000), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def test_a_served_request_against_a_stock_one(benchmark, note, siglip_server, photos):
    searches = {"served": partial(served, siglip_server), "stock": StockSearch(torch.float32)}
    if cpu_has_bf16():
        searches["stock in bf16"] = StockSearch(torch.bfloat16)
    usual = benchmark.pedantic(medians, [searches, photos[:25]], rounds=1)
    large = medians(searches, [as_a_phone_takes_it(photo) for photo in photos[:6]])
    for kind, times in (("grocery photos", usual), ("12 megapixels", large)):
        ours = times.pop("served")
        peers = "; ".join(f"{ours / theirs:.2f} times {name} ({theirs:.0f} ms)" for name, theirs in times.items())
        note(f"{kind}, {torch.get_num_threads()} thread(s): served {ours:.0f} ms is {peers}")
        assert ours <= 1.5 * times["stock"]


@pytest.mark.parametrize("clients", [1, 8])
def test_latency(benchmark, note, siglip_server, photos, clients):
    uploads, texts = islice(cycle(photos), 200), list(islice(TEXTS, 200))

    def load():
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            times = list(threads.map(partial(milliseconds, partial(served, siglip_server)), uploads, texts))
        return times, len(times) / (time.perf_counter() - start)

    times, rate = benchmark.pedantic(load, rounds=1)
    median, tail = np.percentile(times, [50, 99])
    note(f"of {len(times)} requests: median {median:.0f} ms, 99th percentile {tail:.0f} ms, {rate:.1f} a second")


def test_memory_over_many_requests(benchmark, note, tmp_path):
    audit(demo_plan(SMALL_AUDIT | {"composer": "sum", "out": tmp_path / "run"}).runs[0], report=False)
    uploads = cycle(path.read_bytes() for path in sorted((FILES / "gallery").iterdir()))

    def held_after_each_thousand(client):
        held = []
        for _ in range(10):
            for upload in islice(uploads, 1000):
                served(client, upload, next(TEXTS))
            held.append(megabytes("VmRSS"))
        return held

    with serving(ServedRetriever(tmp_path / "run")) as client:
        held = benchmark.pedantic(held_after_each_thousand, [client], rounds=1)
    note(f"MB after each 1,000 of 10,000 requests, client included: {', '.join(f'{each:.0f}' for each in held)}")
    assert held[-1] - held[0] < 50
