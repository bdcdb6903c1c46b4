"""The forecast and --time-limit, on a clock that moves by a second for each picture that the retriever sees."""

import re
import time

import pytest

from cig_audit.audit.forecast import Pace
from cig_audit.settings.run import MachineSettings
from cig_core.connectors.plugins import EmbeddingPlugin
from reports.export.paper import export_files
from reports.figures import drawing
from reports.figures.overlays import trend
from reports.measures.views import views
from reports.part import parts
from tests.support.handmade import attack, result, run_of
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


def test_the_estimate_knows_that_attacked_queries_cost_more():
    """Two attacked queries of 100 seconds come before 98 that take only the one second of their samples."""
    both, certificates = ("plain attacks", "certificates"), ("certificates",)
    pace, query = Pace([both] * 2 + [certificates] * 98), result("q").query
    assert pace.after(both, query.model_copy(update={"seconds": 100, "sampling_seconds": 1})) == 198 / 100
    assert pace.after(both, query.model_copy(update={"seconds": 100, "sampling_seconds": 1})) == 98 / 200
    assert pace.after(certificates, query.model_copy(update={"seconds": 2, "sampling_seconds": 1})) == 97 * 2 / 202


def test_what_was_not_tried_is_no_result_in_any_figure_or_export_and_each_says_so(monkeypatch):
    """Every query that was tried is right, certified and unbroken, so every share is 1 and every abstention 0."""
    monkeypatch.setattr(drawing, "figure", lambda chart: None)
    monkeypatch.setattr(drawing, "encoded", lambda figure, form: b"")
    attacks = [attack(name) for name in ("plain", "smoothed", "served")]
    whole = [result(f"q{i}", 9, covered=True, attacks=attacks) for i in range(12)]
    unattacked = [pending(each, "plain attacks", "other attacks") for each in whole[1:9]]
    unsampled = [pending(each, "plain attacks", "certificates", "other attacks") for each in whole[9:]]
    run = run_of([whole[0], *unattacked, *unsampled], provenance={"label": "cut"}, deployed="served")
    (part,) = parts(run)
    assert run.as_json()["complete"] is False
    for chart in (each for each in part.charts.values() if each.y.share):
        shares = {point["y"] for point in chart.points() if point["x"] <= 1 or "abstention" in chart.name}
        assert shares <= ({0, 1} if "abstention" in chart.name else {1}), chart.name
    for name, table in (part.tables | part.threats).items():
        shares = re.findall(r"([\d.]+)%", " ".join(cell for row in table.rows for cell in row))
        assert set(shares) <= {"0", "100"}, name
    exported = {name: data.decode() if isinstance(data, bytes) else data for name, data in export_files([run])}
    files = {name: text for name, text in exported.items() if re.match(r"(figure|table)-.*\.(csv|md)", name)}
    assert len(files) > 10
    assert all("3 queries' certificates; 11 queries' attacks" in text for text in files.values())
    logs = [text for name, text in exported.items() if name.endswith("-3-not-tried.tsv")]
    assert [[line.split("\t")[2] for line in log.splitlines()[1:]] for log in logs] == [["1"] * 9] * 3
    earlier = run_of(whole, "earlier", {"label": "whole"}, deployed="served")
    assert {point["x"] for point in trend([*views(earlier), *views(run)]).points()} == {"whole"}


def pending(each, *work):
    left = {"query": each.query.model_copy(update={"pending": work}), "attacks": ()}
    if "certificates" in work:
        left |= {"certificates": (), "rankings": each.rankings[:1]}
    return each.model_copy(update=left)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400)])
def test_durations(text, seconds):
    assert MachineSettings(time_limit=text).seconds_allowed == seconds


@pytest.mark.parametrize("text", ["10", "0m", "-5m", "10ms", "soon", ""])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="such as 90s"):
        MachineSettings(time_limit=text)
