"""Items come and go while the server runs."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch
from PIL import Image

from cig_core.data.preprocessing import to_tensor
from cig_core.students import load_student
from tests.support.reference import unit
from tests.support.served_toys import wait_until
from tests.support.serving import SERVED_TOYS, audited, bounded_student, guard_file, post, served_by, serving
from tests.support.toys import Linear
from tests.support.world import TOYS, save

K, KEEP = 3, 1


def vector_of(file):
    return unit(Linear().embed_gallery(to_tensor(Image.open(file))[None]))[0].astype(np.float32)


class Folder:
    def __init__(self, world):
        self.world, self.flags = world, {}

    def add(self, file):
        os.link(file, self.world.gallery / file.name)

    def remove(self, name):
        (self.world.gallery / name).unlink()


class Table:
    def __init__(self, world, database):
        self.database, files = database, sorted(world.gallery.iterdir())
        index = "hnsw (embedding vector_cosine_ops)"
        database.fill([file.name for file in files], np.stack(list(map(vector_of, files))), index)
        self.flags = {"index": database.address}

    def add(self, file):
        self.database.execute(f"INSERT INTO items VALUES ('{file.name}', '{vector_of(file).tolist()}')")

    def remove(self, name):
        self.database.execute(f"DELETE FROM items WHERE id = '{name}'")


def worst_place(student, upload, vectors, name, steps):
    """The item's lowest place, by the student alone, at the clean picture and after an attack on each rival."""
    x, gallery = to_tensor(Image.open(upload)).double(), torch.tensor(np.stack(list(vectors.values()))).double()
    row, tried = list(vectors).index(name), x.expand(len(vectors), -1, -1, -1)
    for _ in range(4):
        tried = tried.clone().requires_grad_()
        (gradient,) = torch.autograd.grad((student(tried) * (gallery - gallery[row])).sum(), tried)
        tried = (x + gradient.sign() * steps / 255).clamp(0, 1)
    scores = student(tried) @ gallery.T
    return int((scores >= scores[:, [row]]).sum(dim=1).max())


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_under_load_no_request_fails_and_each_proof_holds_for_the_gallery_that_it_searched(world, kind, request):
    store = Folder(world) if kind == "folder" else Table(world, request.getfixturevalue("database"))
    student, upload = bounded_student(world), world.root / "ref-1.png"
    run = audited(world, "linear", hardened=student, keep=KEEP, k=[K], **store.flags)
    vectors = {file.name: vector_of(file) for file in sorted(world.gallery.iterdir())}
    rivals = [world.root / f"new-{number}.png" for number in range(3)]  # each is nearer than the target
    for number, file in enumerate(rivals):
        save(np.asarray(Image.open(upload)) + np.random.default_rng(number).integers(-9, 10, (8, 8, 3)), file)

    served = served_by(run)
    with serving(served, recheck_seconds=0.03) as client, ThreadPoolExecutor(2) as threads:
        answers, galleries, done = [], {}, Event()

        def search():
            while not done.is_set():
                answers.append(post(client, upload, certify="true", exclude="item-07.png"))

        def wait_for_the_next_gallery(audit):
            wait_until(lambda: (now := client.get("/guarantee").json()["gallery"])["size"] == len(vectors) and now)
            guarantee = client.get("/guarantee").json()
            galleries[digest := guarantee["gallery"]["digest"]] = dict(vectors)
            assert (guarantee["audit"]["state"], guarantee["audit"]["certified"] is None) == (audit, audit == "stale")
            assert ("are certified" in guarantee["statement"]) == (audit == "current")
            wait_until(lambda: answers and answers[-1].json().get("gallery", digest) == digest)

        clients = [threads.submit(search) for _ in range(2)]
        try:
            wait_for_the_next_gallery("current")
            for file in rivals:
                with served._rechecking:  # or a look could see half of the change, as a gallery of its own
                    store.add(file)
                vectors[file.name] = vector_of(file)
                wait_for_the_next_gallery("stale")
            for name in ("new-1.png", "item-01.png"):
                with served._rechecking:
                    store.remove(name)
                del vectors[name]
                wait_for_the_next_gallery("stale")
        finally:
            done.set()
        assert [each.result() for each in clients] == [None, None]
        assert client.get("/health").status_code == 200
        last = post(client, upload, exclude="new-1.png").json()

    assert {answer.status_code for answer in answers} == {200}
    assert {"new-0.png", "new-2.png"} <= {found["id"] for found in last["results"]} <= set(vectors)
    assert (last["audit"], "new-1.png" in last["notes"][0]) == ("stale", True)
    bodies = [answer.json() for answer in answers]
    proofs = {(body["gallery"], found["id"], found["steps"]) for body in bodies for found in body["results"]}
    proofs = {proof for proof in proofs if proof[2]}
    assert len({gallery for gallery, _, _ in proofs}) >= 4
    network = load_student(student, torch.device("cpu"))
    for gallery, name, steps in proofs:
        searched = {other: vector for other, vector in galleries[gallery].items() if other != "item-07.png"}
        assert worst_place(network, upload, searched, name, steps) <= K - KEEP


def test_only_new_pictures_are_read_and_embedded(world, monkeypatch):
    served, embedded, read = served_by(audited(world, "linear")), [], []
    own, digest = served._audited.models.plain.own, type(served.picture("item-00.png")).digest
    embed, upload = own.embed_gallery, world.root / "ref-1.png"
    monkeypatch.setattr(served._audited, "require_the_same_embedders", lambda: None)  # its probes are pictures too
    monkeypatch.setattr(own, "embed_gallery", lambda images: embedded.append(len(images)) or embed(images))
    monkeypatch.setattr("cig_core.data.pictures.Picture.digest", lambda p: read.append(p.path.name) or digest(p))
    served.recheck()
    assert (embedded, read, served.guarantee.audit.state) == ([], [], "current")

    before = (world.gallery / "item-05.png").read_bytes()
    (world.gallery / "item-05.png").write_bytes(upload.read_bytes())
    (world.gallery / "item-06.png").rename(world.gallery / "renamed.png")
    served.recheck()
    assert (embedded, read) == ([1], ["item-05.png", "renamed.png", "item-05.png"])  # again as it is decoded
    assert set(served.search(upload)[:2]) == {"item-01.png", "item-05.png"}
    assert served.answer(upload).audit == "stale"

    (world.gallery / "item-05.png").write_bytes(before)
    (world.gallery / "renamed.png").rename(world.gallery / "item-06.png")
    served.recheck()
    assert served.answer(upload).audit == "current"


def test_it_starts_on_a_changed_gallery_and_leaves_out_a_file_until_it_is_whole(world, caplog):
    run, whole = audited(world, "linear"), (world.root / "ref-9.png").read_bytes()
    (world.gallery / "item-09.png").unlink()
    (world.gallery / "new.png").write_bytes(whole[:99])
    (world.gallery / "raw.dng").write_bytes(b"a camera's")
    served = served_by(run)
    assert (served.guarantee.gallery.size, served.guarantee.gallery.left_out) == (11, 1)
    assert ("new.png" in caplog.text, "raw.dng" in caplog.text) == (True, True)
    assert all("new.png" not in served.search(world.root / f"ref-{i}.png") for i in (0, 9))
    with serving(served) as client:
        assert client.get("/thumbnail?id=new.png").status_code == 404
        (world.gallery / "new.png").write_bytes(whole)
        served.recheck()
        assert (served.search(whole)[0], served.guarantee.gallery.left_out) == ("new.png", 0)
        (world.gallery / "item-00.png").write_bytes(whole)
        first = client.get("/thumbnail?id=item-01.png").content
        (world.gallery / "item-01.png").write_bytes(whole)
        served.recheck()
        assert first != client.get("/thumbnail?id=item-01.png").content == client.get("/thumbnail?id=new.png").content
        metrics = client.get("/metrics").text
        assert ("cig_audit_audit_stale 1" in metrics, "cig_audit_audit_copies" in metrics) == (True, False)

    world.gallery.rename(world.root / "unmounted")
    with pytest.raises(RuntimeError, match="no such folder"):
        served.recheck()
    assert "new.png" in served.search(whole)


def test_a_row_with_no_picture_is_returned_by_the_deployed_side_and_not_proved(world, database):
    table, upload = Table(world, database), world.root / "ref-1.png"
    guard = guard_file(world, f"{TOYS}:linear", bounded_student(world))
    served = served_by(audited(world, "linear", guard=guard, keep=KEEP, k=[K], **table.flags))
    table.add(upload)
    for _ in ("before the recheck", "after it"):
        answer = served.answer(upload, certify=True)
        assert (answer.audit, answer.results[0].id, answer.results[0].steps) == ("stale", "ref-1.png", 0)
        assert answer.results[1].id == "item-01.png" and answer.results[1].steps > 0
        served.recheck()
    Folder(world).add(upload)
    served.recheck()
    assert served.answer(upload, certify=True).results[0].steps > 0


def test_an_index_that_another_model_filled_stops_the_answers(world, database):
    run = audited(world, "linear", **Table(world, database).flags)
    served = served_by(run)
    database.execute("UPDATE items SET embedding = embedding - embedding - embedding")
    for attempt in (served.recheck, lambda: served.search(world.root / "ref-1.png")):
        with pytest.raises(RuntimeError, match="index has changed"):
            attempt()
    with pytest.raises(ValueError, match="index has changed"):
        served_by(run)


@pytest.mark.parametrize("side", ["proved", "deployed"])
def test_a_plug_in_whose_backend_changes_stops_the_answers_until_it_is_back(world, monkeypatch, side):
    guarded = {"guard": guard_file(world, f"{TOYS}:linear"), "keep": 1, "k": [3]} if side == "deployed" else {}
    monkeypatch.setenv("TOY_SEED", "0")
    with serving(served_by(audited(world, f"{SERVED_TOYS}:Backend", **guarded)), recheck_seconds=0.03) as client:
        monkeypatch.setenv("TOY_SEED", "1")
        wait_until(lambda: client.get("/health").status_code == 503, seconds=20)
        assert post(client, world.root / "ref-1.png").status_code == 503
        monkeypatch.setenv("TOY_SEED", "0")
        wait_until(lambda: client.get("/health").status_code == 200)
        assert post(client, world.root / "ref-1.png").json()["results"][0]["id"] == "item-01.png"
