"""Queries side by side, on two threads whatever the machine has."""

import threading
from concurrent.futures import wait

import pytest
import torch

from certify.sampling.front import NoisyFront
from cig_audit.audit.auditor import Auditor
from cig_audit.execute.watch import Watch
from cig_core.demo import FILES
from cig_core.errors import InputError
from tests.support import tiny
from tests.support.world import results

DEMO = ["run", "--model", "demo", "--gallery", FILES / "gallery", "--queries", FILES / "queries.csv"]
LIGHT = "--subset 3 --n 256 --k 5 --batch-size 32 --attack-queries 1 --attack-steps 3 --attack-draws 2"


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def audited(monkeypatch):
    """The threads in which queries were certified."""
    threads, audit = set(), Auditor.audit

    def noting(self, job):
        if self.context.settings.certificates.certify:
            threads.add(threading.current_thread())
        return audit(self, job)

    monkeypatch.setattr(Auditor, "audit", noting)
    return threads


@pytest.mark.parametrize("flags", ["--offset text --offset-steps 2", "--composer cig --subset 2 --n 32 --attack none"])
def test_the_results_are_those_of_one_query_after_another(cli, tmp_path, audited, flags):
    assert cli(DEMO, LIGHT, flags, "--out", tmp_path / "lanes").code == 0
    assert len(audited - {threading.main_thread()}) == 2
    torch.set_num_threads(1)
    assert cli(DEMO, LIGHT, flags, "--out", tmp_path / "one").code == 0
    lanes, one = results(tmp_path / "lanes"), results(tmp_path / "one")
    for table in ("certificates", "attacks"):
        for ours, theirs in zip(lanes[table], one[table], strict=True):
            assert ours == {key: pytest.approx(value, abs=1e-5) for key, value in theirs.items()}


@pytest.mark.parametrize(("flags", "bound"), [("", "at most"), ("--ray local", "about")])
def test_the_forecast_counts_on_lanes_only_where_they_run(cli, flags, bound):
    assert f"Expected duration: {bound}" in cli(DEMO, LIGHT, "--attack none --dry-run", flags).out


def test_a_users_code_stays_in_one_thread(audit, audited):
    audit()
    assert audited == {threading.main_thread()}


def test_a_model_of_large_pictures_has_all_cores_for_each_query(cli, world, tmp_path, audited):
    tiny.clip(tmp_path / "clip", image_size=96, patch_size=32)
    inputs = ["--gallery", world.gallery, "--queries", world.queries, "--out", tmp_path / "run"]
    assert cli("run --n 16 --attack none --model", tmp_path / "clip", inputs).code == 0
    assert audited == {threading.main_thread()}


def test_queries_that_share_a_reference_keep_one_auditor(cli, world, tmp_path, audited):
    world.ask("a,bag-red-plain,is blue,bag-blue-plain", "b,bag-red-plain,is green,bag-green-plain")
    assert cli(DEMO, "--n 16 --attack none --queries", world.queries, "--out", tmp_path / "run").code == 0
    assert audited == {threading.main_thread()}


@pytest.mark.parametrize(("cause", "code"), [(KeyboardInterrupt, 3), (InputError("the disk is gone"), 2)])
def test_when_the_driver_stops_the_other_lane_ends_after_its_batch(cli, tmp_path, monkeypatch, cause, code):
    """One lane waits in its first batch of eight until the driver is waiting for it to end."""
    flags = (DEMO, LIGHT, "--subset 2 --attack none --out", tmp_path)
    copies, first_come, ending, slow_batches = NoisyFront.copies, {}, threading.Event(), []

    def slow_in_one_lane(self, x, stream, indices):
        in_a_query = threading.current_thread() is not threading.main_thread() and not self.batches.side_by_side
        if in_a_query and first_come.setdefault("lane", threading.current_thread()) is threading.current_thread():
            slow_batches.append(indices)
            assert ending.wait(60)
        return copies(self, x, stream, indices)

    def wait_noting_the_end(futures, **options):
        if not options:
            ending.set()
        return wait(futures, **options)

    def fail(self, query):
        raise cause

    with monkeypatch.context() as patch:
        patch.setattr(NoisyFront, "copies", slow_in_one_lane)
        patch.setattr("cig_audit.execute.lanes.wait", wait_noting_the_end)
        patch.setattr(Watch, "after", fail)
        assert cli(*flags).code == code
    assert slow_batches == [range(32)]
    resumed = cli(*flags)
    assert (resumed.code, "1 query (1 are already done)" in resumed.err) == (0, True), resumed.err
    assert [query["samples"] for query in results(tmp_path)["queries"]] == [256, 256]
