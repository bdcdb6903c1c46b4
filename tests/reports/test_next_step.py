"""Each suggested command runs as it is printed, and is about the retriever that was audited."""

import shlex
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
from PIL import Image

from cig_audit.store import read_run
from cig_core.demo import FILES
from reports.part import parts
from reports.summary import advice
from tests.support.serving import running
from tests.support.students import trained_mlp_of
from tests.support.toy_service import ToyService, service_file
from tests.support.world import TOYS

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.fixture
def mlp(world):
    pictures = [Image.open(path).convert("RGB") for path in sorted(world.gallery.iterdir())]
    return trained_mlp_of(world.root / "student", pictures, retriever=f"{TOYS}:with_text")


@pytest.fixture
def begin(cli, world, monkeypatch):
    """Audits as a user would, by relative paths, with a plug-in in a subfolder and settings that are not defaults."""
    monkeypatch.chdir(world.root)
    (world.root / "small.toml").write_text("n = 200\nattack-steps = 2\nattack-upload-steps = 2\nattack-weakest = 0\n")
    (world.root / "my code").mkdir()
    shutil.copy(TOYS, world.root / "my code" / "toys.py")

    def run(flags, code=0):
        inputs = ["--retriever", "my code/toys.py:with_text", "--out", "runs/first run"]
        common = "--gallery gallery --queries queries.csv --background black --k 2 --subset 2"
        ran = cli("run small.toml", inputs, common, flags)
        assert ran.code == code, ran.err
        return read_run(world.root / "runs" / "first run")

    return run


def suggested(run):
    return [shlex.split(command)[1:] for command in parts(run)[0].advice.commands]


@pytest.fixture
def worth_serving(monkeypatch):
    """Two queries are too few for that. test_scorecard.py has the conditions."""
    monkeypatch.setattr("reports.summary.advice.shortfalls", lambda card: [])


@pytest.fixture
def follow(cli, world):
    def run(words, *further):
        ran = cli(words, *further)
        assert ran.code == 0, ran.err
        return read_run(world.root / words[-1]) if words[0] == "run" else ran

    return run


def test_a_plain_retriever_is_attacked_and_hardened(begin, follow):
    first = begin("--attack none --sigma 0.3 --offset none --offset query --offset-steps 1")
    attacked = follow(*suggested(first))
    assert attacked.provenance.spec_digest == first.provenance.spec_digest
    assert {attack.threat for result in attacked.results for attack in result.attacks} == {"upload"}

    harden, audit = suggested(attacked)
    follow(harden, "--steps 20 --student-size 8")
    hardened = follow(audit)
    assert (hardened.provenance.methods, hardened.provenance.retriever) == (
        ("deterministic",),
        first.provenance.retriever,
    )
    assert [hardened.settings[key] for key in ("background", "k", "subset")] == [first.settings["background"], [2], 2]


def test_cig_gets_a_guard_since_an_mlp_cannot_stand_in_it(cli, follow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = "--subset 1 --k 5 --no-certify --threat upload --attack-upload-steps 1 --attack-steps 1"
    inputs = ["--model", "demo", "--gallery", FILES / "gallery", "--queries", FILES / "queries.csv"]
    assert cli("run --composer cig", inputs, small, "--out first").code == 0
    (harden,) = suggested(read_run(tmp_path / "first"))
    assert "--guard FILE" in follow(harden, "--steps 5 --student-size 8").out
    (tmp_path / "guard.toml").write_text('model = "demo"\nhardened = "first-student"\n')
    guarded = follow(["run", "first/local.toml", "--guard", "guard.toml", "--keep", "1", "--certify", "--out", "next"])
    assert (guarded.provenance.methods, guarded.options.composer) == (("deterministic",), "cig")


def test_a_defended_retriever_is_served_and_then_gated(begin, follow, mlp, worth_serving):
    serve, gate = suggested(begin(f"--attack none --hardened {mlp} --keep 1"))
    assert serve[-2:] == ["--retriever", "my code/toys.py:with_text"]
    with mock.patch("cig_audit.serve.http.listening.listen") as listen:
        follow(serve, "--port 0")  # which compares the digests itself, and refuses another retriever
    assert listen.called
    follow(["run", "runs/first run/local.toml", "--out", "next"])
    follow([word.replace("NEW_RUN", "next") for word in gate])


def test_what_mends_a_shortfall_runs(begin, follow, mlp):
    card = parts(begin(f"--attack none --hardened {mlp}"))[0].card
    (attack,), (keep,) = (mend(card).commands for mend in (advice._attack, advice._keep_more))
    attacked = follow(shlex.split(attack)[1:])
    assert {each.retriever for each in attacked.results[0].attacks} == {"plain", "served"}
    assert attacked.results[0].certificates
    assert follow(shlex.split(keep)[1:]).deployed.keeps == 1


def test_smoothing_that_is_worth_its_cost_is_audited_as_it_would_be_served(begin, follow, worth_serving):
    first = begin("--sigma 0.05 --threat upload")
    service = follow(*suggested(first))
    assert (service.deployed.takes_requests, service.provenance.hashes) == (True, first.provenance.hashes)
    assert service.provenance.spec["smoothing"] == first.provenance.spec["smoothing"]


def test_a_contradiction_is_verified(begin, cli, mlp, inflate):
    inflate("deterministic", lambda bound, proofs, claim: replace(bound(proofs, claim), rho=3.0))
    (verify,) = suggested(begin(f"--hardened {mlp} --attack-steps 10", code=3))
    assert "The certificates are" in cli(verify).out


def test_an_unfinished_run_is_resumed(begin, follow):
    first = begin("--attack none")
    with closing(sqlite3.connect(first.folder / "run.sqlite")) as store, store:
        store.execute("DELETE FROM results WHERE position = ?", (first.results[0].query.position,))
    resumed = follow(*suggested(read_run(first.folder)))
    assert (resumed.complete, resumed.provenance.spec_digest) == (True, first.provenance.spec_digest)


def test_a_ranking_service_is_attacked_and_its_key_stays_out_of_the_page(cli, world, follow, monkeypatch):
    monkeypatch.chdir(world.root)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running(ToyService(world.gallery).app) as client:
        file = service_file(world.root, f"{client.base_url}/form?code=secret-1&lang=secret-2", 'ids = "results[*].id"')
        flags = "--gallery gallery --queries queries.csv --subset 1 --k 1 --n 20 --serve-samples 4 --attack-requests 30"
        assert cli("run", file, flags, "--attack none --out first").code == 0
        first = read_run(world.root / "first")
        attacked = follow(*suggested(first))
    assert attacked.provenance.spec_digest == first.provenance.spec_digest
    assert "not-run" not in {attack.outcome for attack in attacked.results[0].attacks}
    for run in (first, attacked):
        page = (run.folder / "report.html").read_text(encoding="utf-8")
        assert ("secret-" in page, str(world.root) in page, "/form" in page) == (False, False, True)
