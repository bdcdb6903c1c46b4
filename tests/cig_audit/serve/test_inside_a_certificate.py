"""No request inside a certificate loses its item, and the server keeps answering."""

import json
import re
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.responses import JSONResponse
from PIL import Image

from certify.noise import NoisyFront, Stream
from certify.rankers import Scope, ServiceRanker
from certify.voting import Copies
from cig_audit.audit.prepared import TEXT_IGNORED
from cig_audit.pipeline.base import TextReader
from cig_core import embeddings
from cig_core.batches import Batches
from cig_core.connectors.service import Service
from cig_core.data.gallery import Gallery
from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import PictureError, QueryError
from cig_core.service_spec import ServiceSpec
from tests.support.serving import SERVED_TOYS, audited, bounded_student, guard_file, png, running, served_by
from tests.support.toy_service import ToyService, service_file, status
from tests.support.world import TOYS, World, final, save

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"), queries=1)
    world.student = bounded_student(world, f"{TOYS}:with_text")
    world.guard = guard_file(world, f"{TOYS}:with_text", world.student)
    return world


@pytest.fixture(scope="module")
def shop(shared):
    shop = ToyService(shared.gallery)
    with running(shop.app) as client, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        shop.url = str(client.base_url)
        yield shop


@pytest.mark.parametrize("kind", ["voted", "bounded", "kept beside a bound", "kept beside a vote", "own guard", "ids"])
def test_clients_with_different_texts_are_all_answered(shared, kind, monkeypatch):
    monkeypatch.setenv("TOY_GALLERY", str(shared.gallery))
    flags = {
        "voted": {},
        "bounded": {"hardened": shared.student},
        "kept beside a bound": {"hardened": shared.student, "keep": 1},
        "kept beside a vote": {"keep": 1},
        "own guard": {"guard": shared.guard, "keep": 1},
        "ids": {"retriever": "ranker", "keep": 1},
    }[kind]
    served = served_by(audited(shared, out=kind, k=[3], n=32, serve_samples=16, **flags))

    def search(number):
        answer = served.answer(shared.root / "ref-0.png", f"text {number}")
        return answer.results[0].id, answer.deployed_problem

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPool(3) as clients:  # of daemon threads, so a deadlock fails the test and does not hang it
            answers = clients.map_async(search, range(45), chunksize=1).get(timeout=60)
    finally:
        sys.setswitchinterval(interval)
    assert set(answers) == {("item-00.png", None)}


def test_a_preprocess_that_works_in_place_cannot_change_the_picture(world):
    """The resize is linear on the defended side, so the certificates cannot depend on the plug-in's own."""
    for number in range(4):
        save(np.random.default_rng(number).integers(0, 256, (32, 32, 3)), world.root / f"ref-{number}.png")
    world.ask(*(f"q{number},ref-{number}.png,," for number in range(4)))
    for name in ("ShrinksInPlace", "ShrinksACopy"):
        audited(world, f"{SERVED_TOYS}:{name}", name, resize="linear", sigma=[0.02], k=[3])
    assert final(world.results("ShrinksInPlace")) == final(world.results("ShrinksACopy"))


def copies_for(shop, x, **keys):
    spec = ServiceSpec(url=f"{shop.url}/form", image_size=8, rate=1000, retries=0, **keys)
    gallery = Gallery([file.name for file in shop.files] + ["7.png", "7.jpg"], ())
    ranker = ServiceRanker(("",), Scope(np.arange(14)), 3, Service(spec, CPU), gallery)
    return Copies(NoisyFront(0.1, 0, Batches(4), pixels="8bit"), x, Stream(3)), ranker


@pytest.mark.parametrize(
    "failure",
    [status(404), status(500), JSONResponse({"results": None}), status(200), JSONResponse({"results": [{"id": "7"}]})],
    ids=["404", "500", "null", "no JSON", "an unclear id"],
)
def test_whatever_a_picture_makes_a_service_do_costs_one_vote(shop, monkeypatch, failure):
    copies, ranker = copies_for(shop, torch.full((3, 8, 8), 0.55))
    monkeypatch.setattr(shop, "failure", lambda pictures: failure if pictures[0, 0, 0, 0] > 0.6 else None)
    bright = copies.front.copies(copies.x, copies.stream, range(8))[0][:, 0, 0, 0] > 0.6
    assert [ranked == [] for ranked in copies.lists(ranker, range(8))] == bright.tolist()
    assert 0 < bright.sum() < 8


@pytest.mark.parametrize("code", [400, 404, 500])
def test_an_outage_is_never_an_answer(shop, monkeypatch, code):
    copies, ranker = copies_for(shop, torch.full((3, 8, 8), 0.4))
    whole = copies.lists(ranker, range(4))
    monkeypatch.setattr(shop, "script", [status(code)] * 2)  # it ends before the fixed picture is tried
    assert copies.lists(ranker, range(4)) == whole
    monkeypatch.setattr(shop, "failure", lambda pictures: status(code))
    with pytest.raises(QueryError, match=f"HTTP {code}") as raised:
        copies.lists(ranker, range(4))
    assert not isinstance(raised.value, PictureError)


@pytest.mark.parametrize("toy", ["Picky", "PickyRanker"])
def test_a_plug_in_that_returns_none_for_some_copies_is_audited_and_served(world, toy):
    """It has no answer for a plain grey picture either, nor for the upload itself."""
    world.ask("q,ref-0.png,,item-00")
    served = served_by(audited(world, f"{SERVED_TOYS}:{toy}", deployed="served", sigma=[0.05], k=[1], n=64))
    assert final(world.results(), method="served")[0]["radius"] > 0
    upload = np.array(Image.open(world.root / "ref-0.png"))
    upload[0, 0, 0] = 243  # just over 0.95
    assert {served.search(png(upload))[0] for _ in range(8)} == {"item-00.png"}


def test_a_service_behind_a_guard_embeds_whole_pictures(world, shop, monkeypatch):
    sizes = []
    monkeypatch.setattr(shop, "failure", lambda pictures: sizes.append(tuple(pictures.shape[2:])))
    for name in ("gallery/wide.png", "upload.png"):
        save(np.random.default_rng(0).integers(0, 256, (4, 4, 3)).repeat(8, 0).repeat(24, 1), world.root / name)
    service = service_file(world.root, f"{shop.url}/form", 'embedding = "vectors[0]"')
    guard = guard_file(world, f"{TOYS}:linear", bounded_student(world))
    served = served_by(audited(world, None, service=service, guard=guard, keep=1, k=[3]), service=service)
    assert (32, 96) in sizes  # the gallery's
    sizes.clear()
    assert (served.search(world.root / "upload.png")[0], sizes) == ("wide.png", [(32, 96)])


def test_the_picture_and_the_text_may_be_names_in_a_weighted_query(shop, monkeypatch):
    fields = {"q": {"data:image/png;base64,{image}": 1.0, "{text}": 0.5, "blurry": -1}}
    service = Service(ServiceSpec(url=f"{shop.url}/any", format="json", fields=fields, image_size=8), CPU)
    for text, weights in (('5" {k}', {'5" {k}': 0.5}), ("", {}), ("blurry", {})):
        monkeypatch.setattr(shop, "script", [JSONResponse({"results": [{"id": "a"}]})])
        assert service.search(torch.zeros(1, 3, 8, 8), (text,), 1) == [["a"]]
        (picture, weight), *rest = shop.seen[-1][2]["q"].items()
        assert (picture[:27], weight, dict(rest)) == ("data:image/png;base64,iVBOR", 1, weights | {"blurry": -1})


def test_an_embedding_may_be_json_inside_a_string(shop, monkeypatch):
    fields = {"image": "{image}", "entries": '{"clip": {"visual": {"modelName": "ViT-B-32__openai"}}}'}
    service = Service(ServiceSpec(url=f"{shop.url}/form", fields=fields, embedding="clip", image_size=8), CPU)
    monkeypatch.setattr(shop, "script", [JSONResponse({"clip": each}) for each in (json.dumps([0.5, -1]), "[0.5,")])
    assert service.embed_gallery(torch.zeros(1, 3, 8, 8)).tolist() == [[0.5, -1]]
    with pytest.raises(QueryError, match="is not a list of numbers"):
        service.embed_gallery(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("address", "fields", "noted"),
    [
        ("", "", False),
        ("", 'fields = { image = "{image}" }', True),
        ("?q={text}", 'fields = { image = "{image}" }', False),
    ],
)
def test_a_text_that_the_retriever_does_not_read_gets_a_note(shared, shop, tmp_path, address, fields, noted):
    service = service_file(tmp_path, f"{shop.url}/form{address}", fields)
    run = audited(shared, None, tmp_path / "run", service=service, n=16, serve_samples=4, batch_size=2, k=[1])
    served = served_by(run, service=service)
    notes = [served.answer(shared.root / "ref-0.png", text).notes for text in ("is red", " ")]
    assert notes == [[TEXT_IGNORED] if noted else [], []]


def test_a_small_file_of_many_pixels_is_held_in_memory_once(shared):
    """Pillow takes 256 MB for it. The rest is for its decoder and the resize."""
    served = served_by(audited(shared, out="large", hardened=shared.student, keep=1, k=[3]))
    Image.new("1", (8000, 8000)).save(upload := shared.root / "large.png")

    def megabytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    before = megabytes("VmRSS")
    served.answer(upload, certify=True)
    Preprocessing(8, pad_ratio=1.25)(Image.new("RGB", (20_000, 100)))  # padded whole, it takes 1.3 GB
    assert megabytes("VmHWM") - before < 2 * 256


def round_otherwise(monkeypatch, size):
    """As another processor does: every vector that is made from now on moves a little."""

    def moved(vector):
        noise = torch.randn(vector.shape, generator=torch.Generator().manual_seed(len(vector)))
        return vector + size * vector.norm(dim=-1, keepdim=True) * noise / vector.shape[-1] ** 0.5

    entry_of, bind = embeddings.entry_of, TextReader._bind

    def bind_otherwise(*arguments):
        query = bind(*arguments)
        return replace(query, w=moved(query.w))

    monkeypatch.setattr(embeddings, "entry_of", lambda pixels, embedding: entry_of(pixels, moved(embedding)))
    monkeypatch.setattr(TextReader, "_bind", bind_otherwise)


@pytest.mark.parametrize("side", ["hardened", "guard"])
def test_another_processor_resumes_and_serves_the_vectors_that_were_audited(world, monkeypatch, side):
    student = bounded_student(world, f"{TOYS}:with_text")
    flags = {side: student if side == "hardened" else guard_file(world, f"{TOYS}:with_text", student)}
    flags |= {"k": [3], "keep": 1, "cache": False}
    world.ask("q0,ref-0.png,a text,item-00", "q1,ref-1.png,a text,item-01")
    run, request = audited(world, **flags), (world.root / "ref-0.png", "a text")
    certificates = final(world.results())

    def vectors_of(served):
        bound = served._bind(served._state, served._question(served._state, request[1], (), None)[0], None)
        return bound.ranker.gallery.raw.tolist(), bound.ranker.query.w.tolist()

    before = vectors_of(served_by(run))
    round_otherwise(monkeypatch, 0.0025)
    served = served_by(run)
    assert (served.guarantee.audit.state, vectors_of(served)) == ("current", before)

    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute("DELETE FROM results WHERE position = 1")
    audited(world, **flags)
    assert final(world.results()) == certificates

    round_otherwise(monkeypatch, 0.3)
    with pytest.raises(ValueError, match="other vectors"):
        served_by(run)


def test_a_run_in_bf16_that_kept_no_vectors_quotes_no_figures(world):
    world.ask("q0,ref-0.png,red,item-00")
    run = audited(world, None, model="demo", precision="bf16", n=16, k=[1], serve_samples=1)
    assert served_by(run).guarantee.audit.queries == 1
    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute("DELETE FROM blobs WHERE name LIKE '% vector%'")
    guarantee = served_by(run).guarantee
    assert (guarantee.audit.state, guarantee.audit.queries, "bf16" in guarantee.statement) == ("stale", None, True)
