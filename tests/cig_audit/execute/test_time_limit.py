"""The forecast and --time-limit, on timings that the test makes up."""

from dataclasses import replace

import pytest

from cig_audit.audit.attack_cost import attack_cost
from cig_audit.config.plans import run_plan
from cig_audit.config.settings import MachineSettings
from cig_audit.execute import time_limit
from cig_audit.execute.forecast import Prices, expected_seconds
from cig_audit.execute.prepared import PreparedRun
from cig_audit.execute.timings import Timings, _shares_right, measure
from cig_audit.prepare.inputs import read_inputs
from tests.support.world import TOYS, World, final

SLOW = Timings(query=1, smoothed_forward=0.1, smoothed_gradient=0.3, plain_forward=0.1, plain_gradient=0.3)


def prepared(world, retriever="with_text", **flags):
    data = {"gallery": world.gallery, "queries": world.queries, "out": "unused", "retriever": f"{TOYS}:{retriever}"}
    settings = run_plan(None, data | flags).runs[0]
    return PreparedRun.open(settings, read_inputs(settings.data))


def test_the_forecast_adds_up_samples_requests_and_offsets(world):
    run = prepared(world, n=1000, sigma=[0.1, 0.2], offset=["none", "text"], offset_steps=50, attack="none")
    # For each σ: two offsets of 1,000 samples and one request of 32, and 50 gradients.
    assert expected_seconds(run, [0, 1], SLOW) == pytest.approx(dict.fromkeys([0, 1], 1 + 2 * (206.4 + 15)))


def test_the_forecast_counts_attacks_on_the_attacked_queries_alone_and_promotion_too(world):
    run = prepared(world, n=100, attack_queries=1)
    attacked, other = (expected_seconds(run, [position], SLOW)[position] for position in run.inputs.order[:2])
    assert other == pytest.approx(1 + 13.2)
    assert attacked - other >= 0.3 * attack_cost(run.context).plain_gradients > 0
    promoting = prepared(world, n=100, attack_queries=1, promote="item-09")
    assert Prices.of(promoting.context, SLOW).attacking > 1.2 * (attacked - other)


def test_queries_that_are_wrong_with_no_attacker_are_expected_to_cost_no_attack(world):
    world.ask(*(f"q{i},ref-{i}.png,text {i},item-{i + 1:02}" for i in range(4)))
    run = prepared(world, n=100, k=[1, 12], keep_reference=True)
    shares = _shares_right(run, seconds=60)  # four queries, and a fifth at the usual 0.8
    assert shares == pytest.approx({(side, k): {1: 0.16, 12: 0.96}[k] for side, k in shares}) != {}
    fewer = replace(SLOW, shares_right=dict.fromkeys(shares, 0.2))
    assert Prices.of(run.context, fewer).attacking == pytest.approx(Prices.of(run.context, SLOW).attacking / 4)


def test_timings_measure_the_retrievers_own_pace(world, monkeypatch):
    """Each call takes a second on the test's clock, and a batch has 10 images."""
    run, clock = prepared(world, n=100, batch_size=10, attack="none"), [0.0]
    own = run.retriever.plain.own
    monkeypatch.setattr(own, "embed_query", lambda x, _: clock.__setitem__(0, clock[0] + 1) or own.embed_gallery(x))
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    assert measure(run, 0, seconds=3).smoothed_forward == pytest.approx(0.1)


@pytest.mark.parametrize("seconds", [150, 600, 1800, 7200, 40_000])
def test_the_choice_fills_the_time_and_never_exceeds_it(tmp_path, seconds):
    context = replace(prepared(World(tmp_path)).context, planned=96)
    asked, chosen = time_limit.Effort.of(context), time_limit.choose(context, SLOW, seconds)
    cut = replace(
        context, settings=context.settings.changed(**chosen.settings_that_differ(asked)), planned=chosen.subset
    )
    assert 0.95 * seconds <= Prices.of(cut, SLOW).total(cut) <= seconds
    assert chosen.at_most(asked) == chosen
    assert chosen.n >= 100


def test_a_generous_limit_cuts_nothing_and_a_hopeless_one_is_refused(audit, cli, world, monkeypatch):
    assert audit("--time-limit 2h")["provenance"]["given_up"] == []
    monkeypatch.setattr(time_limit, "measure", lambda *_: SLOW)
    ran = cli("run", world.flags(out="short"), "--time-limit 5s")
    assert (ran.code, "not even one query fits" in ran.err) == (2, True)


def test_the_choice_is_said_and_stored_so_that_resuming_gives_the_same(audit, cli, world, monkeypatch):
    monkeypatch.setattr(time_limit, "measure", lambda *_: SLOW)
    flags = "--time-limit 40s --n 5000"
    monkeypatch.setenv("TOY_INTERRUPT", "text 0")
    ran = cli("run", world.flags("interrupted"), flags)
    chosen = {key: world.results()["settings"][key] for key in ("n", "subset")}
    assert (ran.code, chosen["subset"], 100 <= chosen["n"] < 200) == (3, 2, True)
    assert "2 of the 4 queries" in ran.err
    assert "not 5,000" in (world.root / "run" / "report.html").read_text()
    monkeypatch.delenv("TOY_INTERRUPT")
    monkeypatch.setattr(time_limit, "measure", lambda *_: Timings())  # a far quicker machine
    direct = audit(f"--n {chosen['n']} --subset 2", retriever="interrupted", out="direct")
    assert final(audit(flags, retriever="interrupted")) == final(direct)
    assert "n was 5000" in cli("run", world.flags("interrupted"), flags, "--n 4000").err


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400)])
def test_durations(text, seconds):
    assert MachineSettings(time_limit=text).seconds_allowed == seconds


@pytest.mark.parametrize("text", ["10", "0m", "-5m", "10ms", "soon", ""])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="such as 90s"):
        MachineSettings(time_limit=text)
