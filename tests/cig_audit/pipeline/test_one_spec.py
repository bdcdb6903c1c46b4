"""What is audited is what is stored, gated and served."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from PIL import Image

import cig_audit
from cig_audit import SmoothedRetriever, pipeline
from cig_audit.pipeline.voted import Voted
from cig_audit.store import read_run
from cig_core.indexes import is_on_this_machine
from cig_core.students import Student
from reports.records import PipelineRecord
from tests.support.serving import audited, named, served_by
from tests.support.students import untrained_student_of
from tests.support.world import TOYS, final, select


class Negative(Voted):
    """A kind that no other code has heard of."""

    record = PipelineRecord(
        name="served", kind="negative", words="the vote on negatives", sampled=True, votes=True, takes_requests=True
    )

    def __init__(self, parts):
        super().__init__(parts)
        self.methods = (replace(self.methods[-1], name="negated"),)

    def bind(self, question, sigma, offset=None):
        bound = super().bind(question, sigma, offset)
        return replace(bound, front=replace(bound.front, denoiser=lambda images, _: 1 - images))


def test_a_new_kind_is_one_class_and_one_line(audit, cli, world, monkeypatch):
    """It searches with the negative, so what it returns shows that it, and not the usual vote, was run."""
    monkeypatch.setattr(pipeline, "Voted", Negative)
    Image.eval(Image.open(world.root / "ref-5.png"), lambda value: 255 - value).save(world.root / "negative.png")
    world.ask("q,negative.png,,item-05")
    content = audit("--k 1 --sigma 0.1 --deployed served --attack pgd --attack-steps 5 --attack-radius 3")
    (row,) = final(content)
    (attack,) = select(content["attacks"], retriever="served")
    assert (row["method"], attack["outcome"], attack["contradicts"]) == ("negated", "broken", [])
    assert 0 < row["radius"] < attack["breaking_radius"]
    assert "vote on negatives" in (world.root / "run" / "report.html").read_text(encoding="utf-8")
    assert cli("gate", world.root / "run", "--radius 0.01 --min-certified-recall 1").code == 0
    assert served_by(world.root / "run").search(world.root / "negative.png") == ["item-05.png"]


@pytest.mark.parametrize("text", ["cafe\u0301 noir", "caf\xe9\xa0noir", "caf\xe9 noir "])
def test_a_request_reads_a_text_as_the_audit_did(world, text):
    world.ask(f"q,ref-0.png,{text},")
    run = audited(world, "spelling", k=1, n=100)
    (row,) = final(world.results(), method="served")
    assert (row["status"], served_by(run).search(world.root / "ref-0.png", text)) == ("certified", [row["target"]])


def test_with_no_target_the_plain_retrievers_first_result_is_what_must_be_kept(audit, cli, world, monkeypatch):
    monkeypatch.setenv("TOY_BLUE", str(world.gallery / "item-11.png"))
    world.ask("q0,ref-0.png,,", "q1,ref-1.png,,")
    rows = final(audit("--k 1 --deployed served", retriever="blue_under_noise"))
    assert {(row["target"], row["status"]) for row in rows} == {("item-00.png", "miss"), ("item-01.png", "miss")}
    assert cli("gate", world.root / "run", "--radius 0 --min-certified-stability 0.5").code == 1


def test_a_run_is_not_resumed_as_another_deployment(audit, cli, world):
    audit("--subset 1")
    assert "deployed was plain" in cli("run", world.flags(), "--subset 1 --deployed served").err


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("retriever", "{code}:build"),
        ("retriever", "diffusers:{code}:build"),
        ("denoiser", "{code}:build"),
        ("service", {"url": "http://127.0.0.1:9/", "fields": {"image": "{image}"}, "ids": "ids"}),
        ("index", "postgresql://ann@db.invalid/shop"),
        ("guard", "{guard}"),
    ],
)
def test_someone_elses_run_makes_nothing_run_unless_it_is_named(cli, world, key, value):
    run, code, guard = audited(world, subset=1), world.root / "theirs.py", world.root / "guard.toml"
    code.write_text(f"open({str(world.root / 'ran')!r}, 'w')")
    guard.write_text('retriever = "theirs.py:build"')
    theirs = {"retriever": None, key: value.format(code=code, guard=guard) if isinstance(value, str) else value}
    (run / "local.toml").unlink()
    with closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        database.execute("UPDATE meta SET value = json_patch(value, ?) WHERE key = 'settings'", [json.dumps(theirs)])
    for command in ("verify", "serve --port 0"):
        ran = cli(command, run)
        assert (ran.code, f"--{key}" in ran.err) == (2, True), ran.err
    with pytest.raises(ValueError, match=f"--{key}"):
        SmoothedRetriever(run)
    assert not (world.root / "ran").exists()


def test_the_mean_is_served_only_from_a_sound_run(world):
    uncertified = audited(world, out="attacked", certify=False, attack="pgd", attack_steps=1, subset=1)
    unfinished = audited(world, subset=2)
    with closing(sqlite3.connect(unfinished / "run.sqlite")) as database, database:
        database.execute("DELETE FROM results WHERE position = (SELECT min(position) FROM results)")
    for run, why in ((uncertified, "proves nothing"), (unfinished, "Incomplete: 1 of 2")):
        with pytest.raises(ValueError, match=why):
            SmoothedRetriever(run, **named(run))


def test_a_random_gallery_is_refused(cli, world):
    ran = cli("run", world.flags("random_gallery"))
    assert (ran.code, "embed_gallery is random" in ran.err) == (2, True)


def test_a_plugin_that_rounds_by_the_size_of_its_batch_is_served(world):
    assert served_by(audited(world, "rounds_by_batch_size", k=1)).search(world.root / "ref-2.png") == ["item-02.png"]


def test_a_students_copies_are_rounded_where_that_is_asked_for(world, monkeypatch):
    student, seen, call = (
        untrained_student_of(world.root / "student", retriever=f"{TOYS}:with_text"),
        [],
        Student.__call__,
    )
    run = audited(world, hardened=student, pixels="8bit", subset=1, serve_samples=16)
    served = served_by(run)
    monkeypatch.setattr(Student, "__call__", lambda self, images: seen.append(images) or call(self, images))
    served.search(world.root / "ref-0.png")
    levels = 255 * torch.cat(seen)
    assert torch.allclose(levels, levels.round().clamp(0, 255), atol=1e-3)


def test_a_run_on_the_cpu_is_served_on_the_cpu(world, with_gpu):
    run = audited(world, "movable", subset=1)
    with with_gpu():
        assert served_by(run)._audited.models.plain.device.type == "cpu"


def test_a_student_has_512_copies_unless_told_otherwise(world):
    student = untrained_student_of(world.root / "student", retriever=f"{TOYS}:with_text")
    for out, flags, copies in (("usual", {}, 512), ("told", {"serve_samples": 32}, 32)):
        assert (
            read_run(audited(world, out=out, hardened=student, subset=1, k=11, **flags)).options.serve_samples == copies
        )


def test_a_copy_that_makes_the_plugin_raise_costs_one_vote(audit, world, monkeypatch):
    """Two values differ by over 0.25 in one copy of 26, at σ = 0.1."""
    monkeypatch.setenv("TOY_RARE", "0.25")
    pixels = Image.open(world.root / "ref-0.png")
    pixels.putpixel((1, 0), pixels.getpixel((0, 0)))
    pixels.save(world.root / "ref-0.png")
    world.ask("q,ref-0.png,,item-00")
    content = audit("--deployed served --k 1 --sigma 0.1 --n 1000", retriever="raises_on_a_rare_copy")
    (vote,) = final(content, method="vote")
    assert vote["margin"] + 0.5 == pytest.approx(0.9615, abs=0.025)
    assert final(content, method="served")[0]["radius"] > 0 == final(content, method="quantile")[0]["radius"]
    served = served_by(world.root / "run")
    assert {served.search(world.root / "ref-0.png")[0] for _ in range(30)} == {"item-00.png"}
    monkeypatch.setenv("TOY_RARE", "-9")
    with pytest.raises(RuntimeError, match="Other pictures fail too"):
        served.search(world.root / "ref-0.png")


def test_nothing_that_is_published_has_a_path_of_this_machine(audit, cli, world, mlp):
    world.ask(f"q,{world.root / 'ref-0.png'},a,item-00")
    audit("--hardened", mlp, "--attack pgd --attack-steps 1", retriever="with_text")
    for name in ("report.html", "results.json", "run.sqlite"):
        content = (world.root / "run" / name).read_bytes()
        assert str(world.root).encode() not in content
        assert str(TOYS.parent).encode() not in content
    (published := world.root / "published").mkdir()
    shutil.copy(world.root / "run" / "run.sqlite", published)
    assert (
        cli("verify", published, world.flags("with_text")[:4], "--hardened", mlp, f"--retriever {TOYS}:with_text").code
        == 0
    )


def test_local_settings_audit_the_same_pipeline_again(audit, cli, world):
    first = audit("--subset 1 --k 2 --sigma 0.1 --keep-reference --background black --pixels clip")
    assert cli("run", world.root / "run" / "local.toml", "--out", world.root / "again").code == 0
    again = world.results("again")
    assert (again["provenance"]["spec_digest"], again["certificates"]) == (
        first["provenance"]["spec_digest"],
        first["certificates"],
    )


def test_python_runs_and_evaluates_as_the_commands_do(audit, cli, world):
    keys = {"gallery": world.gallery, "queries": world.queries, "retriever": f"{TOYS}:linear"}
    folder = cig_audit.run(keys, n=200, attack="none", out=world.root / "python")
    assert cig_audit.results(folder)["certificates"] == audit()["certificates"]
    assert (
        cig_audit.evaluate(**keys) == cli("evaluate --json", [f"--{key}={value}" for key, value in keys.items()]).json()
    )
    with pytest.raises(ValueError, match='did you mean "sigma"'):
        cig_audit.run(keys, sigmas=1, out=world.root / "other")


@pytest.mark.parametrize(
    ("address", "local"),
    [
        ("ann@localhost:5433/shop", True),
        ("/shop?host=/var/run/postgresql", True),
        ("[::1]/shop", True),
        ("db.invalid/shop", False),
        ("localhost,db.invalid/shop", False),
        ("localhost/shop?hostaddr=192.0.2.1", False),
        ("localhost/shop?%68ost=db.invalid", False),
        ("localhost?a@db.invalid/shop", False),
        ("ann@db.invalid,b@localhost/shop", False),
    ],
)
def test_only_a_database_that_is_plainly_on_this_machine_is_read_without_being_named(address, local):
    assert is_on_this_machine(f"postgresql://{address}") == local
