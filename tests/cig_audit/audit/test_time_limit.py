"""The forecast and --time-limit, on a clock that moves by a second for each picture that the retriever sees."""

import time

import pytest

from cig_audit.settings.run import MachineSettings
from cig_core.connectors.plugins import EmbeddingPlugin
from tests.support.serving import served_by
from tests.support.world import TOYS, World, final, select

ATTACKS = "--attack pgd --attack-steps 5 --attack-radius 0.01 --attack-linf 0.1 --k 1 --batch-size 20"


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, queries=12)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now, embeddings = [time.time()], EmbeddingPlugin._embeddings

    def timed(plugin, method, images, *rest):
        now[0] += len(images)
        return embeddings(plugin, method, images, *rest)

    monkeypatch.setattr(EmbeddingPlugin, "_embeddings", timed)
    for name in ("time.time", "time.perf_counter"):
        monkeypatch.setattr(name, lambda: now[0])
    return now


def test_the_forecast_is_the_time_of_the_samples(cli, world):
    ran = cli("run", world.flags(), "--n 300 --sigma 0.1 --sigma 0.2 --subset 3 --dry-run")
    assert "Expected duration: about 30.0 min" in ran.out  # 3 queries, two σ, 300 seconds each


def test_a_generous_limit_cuts_nothing_and_gives_the_same_as_none(audit):
    limited, free = audit(ATTACKS, "--subset 2 --time-limit 99h"), audit(ATTACKS, "--subset 2", out="free")
    assert (limited["provenance"]["given_up"], limited["certificates"]) == ([], free["certificates"])
    assert [each["outcome"] for each in limited["attacks"]] == [each["outcome"] for each in free["attacks"]]


def test_a_hopeless_limit_is_refused_and_leaves_no_run(audit, cli, world):
    ran = cli("run", world.flags(), "--time-limit 5s")
    assert (ran.code, "not even one query fits" in ran.err) == (2, True)
    assert audit("--n 100 --subset 1")["complete"]


def test_the_deadline_is_kept_and_what_was_not_tried_counts_against_the_run(audit, cli, world, clock):
    start = clock[0]
    content = audit("--n 5000 --k 1 --batch-size 20 --time-limit 900s")
    provenance = content["provenance"]
    assert clock[0] - start <= 900
    assert (content["settings"]["n"], provenance["planned"] + provenance["untried"]) == (100, 12)
    assert 0 < len(content["queries"]) == provenance["planned"] < 8
    assert "100 samples, not 5,000" in " ".join(provenance["given_up"])
    assert all(row["radius"] > 0 for row in final(content, method="vote"))
    assert cli("gate", world.root / "run", "--method vote --radius 0 --min-certified-recall 0.8").code != 0
    finished = audit("--n 5000 --k 1 --batch-size 20")
    assert (finished["provenance"]["untried"], len(final(finished, method="vote", n=100))) == (0, 12)
    assert "n was 5000" in cli("run", world.flags(), "--n 4000 --k 1").err


def test_a_plain_deployments_attacks_come_first_and_the_run_can_be_read_back(audit, cli, world):
    content = audit(ATTACKS, "--ranks-only --attack-requests 10 --attack-queries 3 --time-limit 2000s")
    assert len({each["query"] for each in select(content["attacks"], retriever="plain")}) == 3
    assert 0 < len(final(content, method="vote")) < 12
    assert "lack some of their attacks" in " ".join(content["provenance"]["given_up"])
    assert cli("verify", world.root / "run", "--count 1 --retriever", f"{TOYS}:linear").code == 0
    assert served_by(world.root / "run").search(world.root / "ref-0.png") == ["item-00.png"]


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400)])
def test_durations(text, seconds):
    assert MachineSettings(time_limit=text).seconds_allowed == seconds


@pytest.mark.parametrize("text", ["10", "0m", "-5m", "10ms", "soon", ""])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="such as 90s"):
        MachineSettings(time_limit=text)
