"""ServedRetriever: the function that it computes, and the runs that it refuses."""

import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image

from certify.noise import Stream
from certify.rankers import VectorRanker
from certify.voting import Copies
from cig_audit.audit.job import offset_name
from cig_audit.store import read_run
from cig_core.data.preprocessing import to_tensor
from tests.support import toys
from tests.support.reference import unit
from tests.support.serving import SERVED_TOYS, audited, png, served_by
from tests.support.world import TOYS, World, final, save

GREY = png(np.full((8, 8, 3), 128))


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    return served_by(audited(world, f"{SERVED_TOYS}:Scripted"), k=1)


@pytest.fixture
def known_entropy(monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    return Stream(7)


def edit_store(run, statement):
    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute(statement)


@pytest.mark.parametrize("retriever", ["with_text", "ranker"])
def test_the_votes_are_those_of_the_definition(world, known_entropy, monkeypatch, retriever):
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    served = served_by(audited(world, retriever, sigma=[0.6], serve_samples=16, serve_votes=2, k=[1, 4]))
    assert served._audited.models.plain.embeds == (retriever != "ranker")
    world.queries.unlink()
    toy, files, upload = toys.WithText(), sorted(world.gallery.iterdir()), world.root / "ref-1.png"
    gallery = unit(toy.embed_gallery(torch.stack([to_tensor(Image.open(file)) for file in files])))
    copies = to_tensor(Image.open(upload)) + 0.6 * known_entropy.gaussian(range(16), (3, 8, 8), torch.device("cpu"))
    w = toy.text_vector("a text").numpy() if retriever == "with_text" else 0
    scores = (unit(toy.embed_gallery(copies)) + w) @ gallery.T
    for excluded in ([], [1]):
        scores[:, excluded] = -np.inf
        votes = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=12)
        found = served.vote(upload, "a text", exclude=[files[row].stem for row in excluded])
        assert [match.votes for match in found] == sorted(votes, reverse=True)[:4]
        assert all(match.votes == votes[int(match.id[5:7])] for match in found)
    if retriever == "ranker":  # its own gallery may have more
        assert "item-99" in served.answer(upload, exclude="item-99").notes[0]
    else:
        with pytest.raises(ValueError, match="not in the gallery"):
            served.search(upload, exclude="item-99")


def test_an_upload_that_is_a_gallery_item_is_left_out_only_by_name(scripted, world):
    assert scripted.search(world.gallery / "item-03.png") == ["item-03.png"]
    assert scripted.search(Image.open(world.gallery / "item-03.png"), exclude="item-03") != ["item-03.png"]


def test_no_statement_covers_a_request_that_keeps_in_what_the_audit_left_out(scripted, world):
    save(np.asarray(Image.open(world.root / "ref-0.png")), world.gallery / "alike.png")
    world.ask("a,item-00,,alike", "b,ref-1.png,,item-01")
    served, upload = served_by(audited(world, sigma=[0.05], k=[1])), world.gallery / "item-00.png"
    assert (served.guarantee.audit.certified, served.guarantee.audit.certified_only_with_exclude) == (2, 1)
    assert "does not name those in exclude is not covered" in served.guarantee.statement
    assert "exclude" not in " ".join([scripted.guarantee.statement, *scripted.guarantee.conditions])
    for exclude, first in (("item-00", "alike.png"), ((), "item-00.png")):  # each request's own proof is of itself
        (found,) = served.answer(upload, exclude=exclude, certify=True).results
        assert (found.id, found.steps > 0) == (first, True)


def test_the_guarantee_counts_each_query_once(world):
    summary = served_by(audited(world, sigma=[0.1], n=1000), k=1).guarantee.audit
    rows = final(world.results(), method="served", k=1)
    assert (summary.queries, summary.certified) == (4, sum(row["status"] == "certified" for row in rows))
    assert summary.certified_at_one_step == sum(row["upload_steps"] >= 1 for row in rows) > 0


def test_the_retriever_is_bound_without_the_upload(world, monkeypatch):
    served, requests = served_by(audited(world)), []
    bind = served._audited.models.smoothed.bind
    monkeypatch.setattr(
        served._audited.models.smoothed, "bind", lambda request: requests.append(request) or bind(request)
    )
    assert [served.search(world.root / f"ref-{i}.png", "same")[0] for i in (0, 1)] == ["item-00.png", "item-01.png"]
    assert [request.reference.unique().tolist() for request in requests] == [[0.5]]


@pytest.mark.parametrize("text", ["", "only global randomness"])
def test_each_request_draws_from_the_systems_entropy(scripted, monkeypatch, text):
    def answers(entropy):
        monkeypatch.setattr("secrets.randbits", lambda bits: next(entropy))
        return [torch.manual_seed(0) and tuple(scripted.vote(GREY, text)) for _ in range(8)]

    scripted.search(GREY, text)  # binding a new text draws too
    first = answers(count())
    assert len(set(first)) > 4
    assert answers(count()) == first != answers(count(100))


def test_a_nan_copy_has_no_vote_and_an_outage_is_an_error(scripted, known_entropy, monkeypatch):
    tallied, search = [], VectorRanker.of_embeddings
    monkeypatch.setattr(VectorRanker, "of_embeddings", lambda s, h: tallied.append(search(s, h)) or tallied[-1])
    scripted.search(GREY, "nan above")
    corner = 128 / 255 + 0.25 * known_entropy.gaussian(range(16), (3, 8, 8), torch.device("cpu"))[:, 0, 0, 0]
    assert [ranked == [] for ranked in tallied[0]] == (corner > 0.5).tolist()
    with pytest.raises(RuntimeError, match="NaN"):
        scripted.search(GREY, "all nan")
    with pytest.raises(RuntimeError, match="is down"):
        scripted.search(GREY, "outage")


def test_a_plug_in_is_called_by_one_thread_at_a_time(scripted):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: scripted.search(GREY, "alone"), range(8)))


def test_a_plug_in_gets_no_larger_batch_than_the_audit_checked(world, monkeypatch):
    served, sizes = served_by(audited(world, batch_size=4), batch_size=64), []
    own = served._audited.models.plain.own
    embed = own.embed_query
    monkeypatch.setattr(own, "embed_query", lambda images, text: sizes.append(len(images)) or embed(images, text))
    copies = served.answer(GREY).copies
    assert sizes == [4] * (copies // 4)


def test_an_upload_is_put_on_the_runs_background(world, known_entropy):
    served = served_by(audited(world, background="black"))
    black, white = (served.vote(png(np.full((8, 8, 3), level))) for level in (0, 255))
    assert served.vote(png(np.full((8, 8, 4), (200, 90, 10, 0)))) == black != white


def test_a_text_gets_the_offset_that_was_certified(world, monkeypatch):
    world.ask("a,item-00,same,item-05", "b,item-01,same,item-05")
    run, used, lists = audited(world, offset=["text", "query"], offset_steps=12, serve_samples=16), [], Copies.lists
    served = served_by(run)
    monkeypatch.setattr(Copies, "lists", lambda copies, *rest: used.append(copies.front.offset) or lists(copies, *rest))
    stored = [np.load(io.BytesIO(read_run(run).blob(offset_name(i, 0.25, "text")))) for i in (0, 1)]
    served.search(GREY, "same", gallery_id="item-00")
    edit_store(run, "DELETE FROM blobs")  # so that the second is found again, as for a text that was never audited
    served.search(GREY, "same", gallery_id="item-01")
    assert np.allclose(np.stack(used), stored, atol=1e-6)
    assert not np.allclose(*stored)
    with pytest.raises(ValueError, match="conditional"):
        served_by(run, offset="query")


def test_it_serves_only_what_the_run_certified(world):
    run = audited(world, sigma=[0.25, 0.5], k=[1, 3])
    assert len(served_by(run, sigma=0.5).search(GREY)) == 3
    for choice, message in (
        ({}, r"\(0.25, 0.5\); choose one with --sigma"),
        ({"sigma": 0.3}, "no results for sigma 0.3"),
        ({"sigma": 0.5, "k": 2}, "no results for k 2, only for 1, 3"),
        ({"sigma": 0.5, "serve_samples": 8}, "serve-samples is a setting of `run`"),
        ({"sigma": 0.5, "galery": "here"}, 'did you mean "gallery"'),
    ):
        with pytest.raises(ValueError, match=message):
            served_by(run, **choice)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("DELETE FROM results WHERE position = 2", "Incomplete: 1 of"),
        (
            "UPDATE results SET json = json_set(json, '$.query.error', 'NaN') WHERE position = 0",
            "1 of its queries failed",
        ),
        ("INSERT INTO meta VALUES ('changed', 'the index changed')", "the index changed"),
        ("UPDATE meta SET value = json_set(value, '$.certify', json('false')) WHERE key = 'settings'", "no-certify"),
        ("UPDATE meta SET value = json_set(value, '$.offset', json_array('query')) WHERE key = 'settings'", "condit"),
        ("UPDATE results SET json = replace(json, '\"conditional\":false', '\"conditional\":true')", "conditional"),
        (
            "UPDATE meta SET value = json_set(value, '$.methods', json_array('vote')) WHERE key <> 'settings'",
            "certifies no",
        ),
        (
            "UPDATE results SET json = json_set(json, '$.attacks', json_array(json_object('query', 'q0', 'scope', "
            "'gallery', 'retriever', 'smoothed', 'k', 1, 'outcome', 'broken', 'contradicts', json_array('vote'))))",
            "CONTRADICTION: 4 attacks",
        ),
    ],
)
def test_it_refuses_a_run_that_proves_nothing(world, statement, message):
    edit_store(run := audited(world), statement)
    with pytest.raises(ValueError, match=message):
        served_by(run)


def test_it_refuses_a_changed_model(world, monkeypatch):
    (plugin := world.root / "mine.py").write_text(TOYS.read_text())
    monkeypatch.setenv("TOY_SEED", "0")
    runs = [audited(world, f"{plugin}:linear"), audited(world, "hidden_weights", out="hidden")]
    plugin.write_text(TOYS.read_text().replace("seed=0", "seed=1"))
    monkeypatch.setenv("TOY_SEED", "1")
    for run in runs:
        with pytest.raises(ValueError, match="retriever has changed"):
            served_by(run)


def test_a_gallery_may_move(world):
    run, moved = audited(world), world.gallery.rename(world.root / "moved")
    answer = served_by(run, gallery=moved).answer(world.root / "ref-2.png")
    assert (answer.results[0].id, answer.audit) == ("item-02.png", "current")
