"""verify --server, against honest servers and faulty ones."""

import json
import runpy
import shutil
from dataclasses import replace
from itertools import count

import pytest

from cig_core.data.pictures import read_picture
from tests.support.serving import SERVED_TOYS, audited, bounded_student, guard_file, running, served_by, serving
from tests.support.toy_service import ToyService, service_file
from tests.support.world import ROOT, TOYS, World, final, results, select


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    world.ask(*(f"q{i},ref-{i}.png,text {i},item-{i:02}" for i in range(3)), "own,item-04,text,")
    audited(world, sigma=[0.1], n=1000)
    return world


@pytest.fixture
def retriever(world, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return served_by(world.root / "run")


@pytest.fixture
def check(cli, world):
    def run(client, *flags, out="run"):
        return cli("verify", world.root / out, f"--server {client.base_url}", *flags)

    return run


def without_its_first(answer):
    return answer.model_copy(update={"results": answer.results[1:]})


def failed(ran):
    assert ran.code == 3, ran.err
    return [line[6:].partition(":")[0] for line in ran.out.splitlines() if line.startswith("FAIL")]


def test_an_honest_server_passes_and_gets_no_noise(check, retriever, world, monkeypatch):
    before, sent, answer = (world.root / "run" / "results.json").read_bytes(), [], retriever.answer
    monkeypatch.setattr(retriever, "answer", lambda **request: sent.append(request) or answer(**request))
    monkeypatch.setenv("CIG_AUDIT_TOKEN", "s3cret")
    with serving(retriever, "s3cret") as client:
        ran = check(client, "--queries", world.queries)
    assert (ran.code, ran.out.count("PASS")) == (0, 4), ran.err + ran.out
    certified = [row for row in final(world.results(), method="served", k=5) if row["radius"]]
    pictures = len(certified) + sum(row["upload_steps"] >= 1 for row in certified)
    assert (len({request["image"] for request in sent[1:]}), len(sent[1:])) == (pictures, 4 * pictures)
    assert {tuple(request["exclude"]) for request in sent if request["text"] == ["text"]} == {("item-04.png",)}
    assert (world.root / "run" / "results.json").read_bytes() == before
    assert json.loads((world.root / "run" / "deployment.json").read_text())["passed"]


@pytest.mark.parametrize("method", ["served", "deterministic"])
def test_the_uploads_that_broke_the_plain_retriever_are_sent_and_answered_rightly(
    check, world, monkeypatch, capsys, method
):
    attack = {"attack": "pgd", "threat": ["upload"], "attack_retriever": ["plain"], "attack_upload_steps": 1}
    proof = {"sigma": [0.1], "k": [1]}
    if method == "deterministic":
        proof = {"guard": guard_file(world, f"{TOYS}:linear", bounded_student(world)), "keep": 1, "k": [2]}
    run = audited(world, f"{SERVED_TOYS}:Brittle", method, attack_steps=4, **attack, **proof)
    covered = {row["query"] for row in final(results(run), method=method) if row["upload_steps"] >= 1} - {"own"}
    broken = [
        row for row in select(results(run)["attacks"], outcome="broken", variant="png") if row["query"] in covered
    ]
    assert broken
    retriever, sent = served_by(run), []
    answer = retriever.answer
    monkeypatch.setattr(retriever, "answer", lambda **request: sent.append(request["image"]) or answer(**request))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(retriever) as client:
        ran = check(client, out=method)
        assert (ran.code, "β" in ran.out, "σ" in ran.out) == (0, *[method == "served"] * 2), ran.out + ran.err
        pictures = {read_picture(upload).tobytes() for upload in sent}
        assert all(read_picture(run / row["file"]).tobytes() in pictures for row in broken)

        monkeypatch.setattr("sys.argv", ["", str(run), str(run), "--url", str(client.base_url), "--requests=3"])
        runpy.run_path(str(ROOT / "examples" / "replay_uploads.py"), run_name="__main__")
    requests = 3 * len(broken)
    line = f"Certified: {len(broken)} upload(s) broke the plain retriever; {requests} of {requests} requests were right"
    assert line in capsys.readouterr().out


def test_a_guard_that_loses_one_target_or_answers_alone_fails(check, world, monkeypatch):
    run = audited(world, "linear", "guarded", hardened=bounded_student(world), keep=1, k=[3])
    retriever, requests = served_by(run), count()
    answer = retriever.answer

    def faulty(*request, **named):
        found = answer(*request, **named).model_copy(update={"deployed_problem": "it is down"})
        return without_its_first(found) if next(requests) == 1 else found

    monkeypatch.setattr(retriever, "answer", faulty)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(retriever) as client:
        failures = failed(check(client, "--serve-requests 1", out="guarded"))
    assert failures == ["certified targets are returned", "the deployed search answers"]


def test_a_server_whose_gallery_has_changed_fails(check, world, tmp_path, monkeypatch):
    (shutil.copytree(world.gallery, tmp_path / "gallery") / "item-11.png").unlink()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(served_by(world.root / "run", gallery=tmp_path / "gallery")) as client:
        assert failed(check(client)) == ["it serves this run"]


def test_a_server_of_another_run_fails(check, retriever, world):
    with serving(served_by(audited(world, out="fewer", sigma=[0.1], serve_samples=8))) as client:
        assert failed(check(client)) == ["it serves this run"]


def test_a_server_that_loses_targets_fails(check, retriever, monkeypatch):
    answer = retriever.answer
    monkeypatch.setattr(retriever, "answer", lambda *request, **named: without_its_first(answer(*request, **named)))
    with serving(retriever) as client:
        assert "certified targets are returned" in failed(check(client))


def test_a_server_with_more_noise_fails_before_it_loses_a_target(check, retriever):
    retriever._choice = replace(retriever._choice, sigma=0.4)
    with serving(retriever) as client:
        assert failed(check(client)) == ["targets get their votes"]


def test_a_server_with_fixed_noise_fails(check, retriever, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    with serving(retriever) as client:
        assert failed(check(client)) == ["the noise is fresh"]


def test_a_check_that_cannot_be_made_never_passes(check, retriever, world, cli, tmp_path):
    with running(ToyService(world.gallery).app) as client:
        ran = cli("verify", world.root / "run", "--server", service_file(tmp_path, f"{client.base_url}/form"))
    assert (ran.code, "does not vote" in ran.err) == (2, True)
    for flags in ("--server 127.0.0.1:1", "--server http://127.0.0.1:1 --count 1", "--serve-requests 2"):
        assert cli("verify", world.root / "run", flags).code == 2
    with serving(retriever, "s3cret") as client:
        assert (check(client).code, check(client, out="nothing").code) == (3, 2)
    assert not json.loads((world.root / "run" / "deployment.json").read_text())["passed"]


def test_an_audit_of_a_server_that_votes_refuses_or_says_so(retriever, world, cli, monkeypatch, tmp_path):
    before = (world.root / "run" / "results.json").read_bytes()
    with serving(retriever) as client:
        service = ["--service", service_file(tmp_path, f"{client.base_url}/search"), "--deployed served"]
        data = ["--gallery", world.gallery, "--queries", world.queries]
        ran = cli("run", *service, data, "--out", tmp_path / "twice")
        assert (ran.code, "verify RUN --server URL" in ran.err) == (2, True)
        assert cli("run", *service, data, "--out", world.root / "run").code == 2
    assert (world.root / "run" / "results.json").read_bytes() == before
    monkeypatch.setenv("TOY_RUN", str(world.root / "run"))
    ran = cli("run", world.flags(f"{SERVED_TOYS}:Voter", "hidden"), "--subset 1 --n 20 --k 5 --serve-samples 4")
    assert "second layer of noise" in ran.err
