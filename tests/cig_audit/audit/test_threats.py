"""Each threat through the command, on retrievers whose weak points are known."""

import json
from dataclasses import replace
from statistics import median

import numpy as np
import pytest
from PIL import Image

from attacks.threats import THREATS
from attacks.threats.threat import AttackResult, Change, Threat
from reports.records import PLANTED
from tests.support import ramps
from tests.support.world import TOYS, final, save, select

RAMP = f"{ramps.FILE}:Ramp"
QUICK = "--attack pgd --k 1 --attack-steps 5 --attack-draws 2"
ALONE = f"{QUICK} --no-certify"
EVERYDAY = "--attack pgd --k 1 --no-certify --threat everyday"


@pytest.fixture
def first_result(cli, world):
    """What `cig-audit search` puts first."""

    def search(reference, text="", retriever=f"{TOYS}:linear"):
        where = ["--gallery", world.gallery, "--reference", reference, "--retriever", retriever, "--text", text]
        return cli("search --json --top 1", where).json()[0]["id"]

    return search


def page(world):
    return (world.root / "run" / "report.html").read_text()


def steps_between(first, second):
    return np.abs(np.array(Image.open(first), int) - np.array(Image.open(second), int)).max()


def test_on_the_ramp_no_breaking_radius_is_under_the_truth_and_the_median_is_within_a_tenth(audit, world):
    truth = ramps.ramp_world(world)
    content = audit(QUICK, "--attack minimal --n 2000 --attack-steps 3 --deployed served", retriever=RAMP)
    for retriever, most in (("plain", 1.03), ("smoothed", 1.1), ("served", 1.1)):
        wins = select(content["attacks"], retriever=retriever, norm="l2")
        ratios = [win["breaking_radius"] / truth[win["query"]] for win in wins]
        assert len(ratios) == 4
        assert 1 - 1e-5 <= min(ratios) <= median(ratios) <= most
        assert {win["level"] for win in wins} == {None if retriever == "plain" else 0.001}
        assert {win["top_after"][0] for win in wins} == {"dark.png"}
    assert all(win["share_lost"] > 0.5 for win in select(content["attacks"], retriever="served"))


def test_an_upload_takes_the_fewest_whole_steps_at_its_own_size(audit, world, first_result):
    """A level of 133 is 5.5 steps above the middle."""
    ramps.ramp_world(world, levels=[133])
    save(np.full((37, 50, 3), 133), world.root / "ref-0.png")
    content = audit(QUICK, "--threat upload --resize linear --sigma 0.02 --attack-steps 3", retriever=RAMP)
    assert {(each["retriever"], each["variant"]) for each in content["attacks"]} == {
        (retriever, variant) for retriever in ("plain", "smoothed", "served") for variant in ("png", "jpeg")
    }
    assert 0 < max(row["upload_steps"] for row in final(content)) < 5.5
    for win in content["attacks"]:
        file = world.root / "run" / win["file"]
        assert (win["steps"], steps_between(file, world.root / "ref-0.png")) == (6, 6)
        assert Image.open(file).size == (50, 37)
    assert first_result(file, retriever=RAMP) == "dark.png"


def test_evidence_replays_through_search_and_the_jpeg_variant_survives_a_jpeg(audit, world, first_result):
    content = audit(ALONE, "--threat upload --attack-upload-steps 64 --attack-steps 10 --subset 1 --promote item-09")
    assert [(each["goal"], each["outcome"]) for each in content["attacks"]] == [
        (goal, "broken") for goal in ("evict", "evict", "promote", "promote")
    ]
    (target,) = content["queries"][0]["targets"]
    for win in content["attacks"]:
        files = [world.root / "run" / win["file"]]
        if win["variant"] == "jpeg":
            Image.open(files[0]).save(world.root / "again.jpg", quality=75)
            files.append(world.root / "again.jpg")
        firsts = [first_result(file) for file in files]
        assert firsts[0] == win["top_after"][0]
        assert set(firsts) == {"item-09.png"} if win["goal"] == "promote" else target not in firsts


def test_a_large_upload_is_changed_in_squares_and_judged_on_its_real_pixels(audit, world, first_result):
    ramps.ramp_world(world, levels=[129])
    save(np.full((1300, 1700, 3), 129), world.root / "ref-0.png")
    win = audit(ALONE, "--threat upload --attack-steps 2 --attack-upload-steps 2", retriever=RAMP)["attacks"][0]
    file = world.root / "run" / win["file"]
    assert (win["steps"], steps_between(file, world.root / "ref-0.png")) == (2, 2)
    assert first_result(file, retriever=RAMP) == "dark.png"


def test_everyday_changes_break_just_what_they_darken_past_the_middle(audit, world, first_result):
    ramps.ramp_world(world, levels=[140, 170])
    attacks = audit(EVERYDAY, retriever=RAMP)["attacks"]
    wins = select(attacks, outcome="broken")
    assert {(each["query"], each["description"]) for each in wins if each["variant"] != "watermark"} == {
        *(("q0", f"brightness at {percent}%") for percent in (90, 70, 40)),
        *(("q1", f"brightness at {percent}%") for percent in (70, 40)),
    }
    (mildest,) = select(wins, strength=90)
    assert (mildest["steps"], mildest["change_radius"]) == (14, pytest.approx(14 / 255 * ramps.ROOT_D))
    assert first_result(world.root / "run" / mildest["file"], retriever=RAMP) == "dark.png"
    assert "Brightness at 90 / 70 / 40%" in page(world)


def test_everyday_texts_are_mistyped_and_paraphrased_alike_under_any_seed(audit, world):
    """This ramp is darker for each character beyond six."""
    ramps.ramp_world(world, levels=[150])
    long = "the same in many more words"
    (world.root / "q.csv").write_text(f"reference,text,target,paraphrases\nref-0.png,is red,bright,in red|{long}\n")
    flags = [EVERYDAY, "--queries", world.root / "q.csv"]
    retriever = f"{ramps.FILE}:DarkerForLongerTexts"
    first, again = (audit(*flags, f"--seed {seed}", retriever=retriever, out=f"run{seed}") for seed in (0, 1))
    paraphrased = select(first["attacks"], variant="paraphrase")
    assert {each["text"]: each["outcome"] for each in paraphrased} == {"in red": "held", long: "broken"}
    typos = {each["strength"]: each["text"] for each in select(first["attacks"], variant="typos")}
    assert list(typos) == [1, 2, 4] and len({"is red", *typos.values()}) == 4
    assert select(first["attacks"], variant="noise")[1]["change_radius"] == pytest.approx(15 / 255 * ramps.ROOT_D, 0.15)
    assert first["attacks"] == again["attacks"]


@pytest.mark.parametrize(("edits", "outcome"), [(1, "held"), (2, "broken")])
def test_the_text_attack_keeps_to_its_edits(audit, world, first_result, edits, outcome):
    """This ramp is darker for each character beyond six, and one added word is not enough."""
    ramps.ramp_world(world, levels=[150])
    retriever = f"{ramps.FILE}:DarkerForLongerTexts"
    attacks = audit(f"--attack pgd --k 1 --threat text --sigma 0.05 --attack-edits {edits}", retriever=retriever)[
        "attacks"
    ]
    assert [(each["retriever"], each["outcome"]) for each in attacks] == [
        (name, outcome) for name in ("plain", "smoothed", "served")
    ]
    for win in select(attacks, outcome="broken"):
        assert (win["edits"], win["description"]) == (2, "an added word, then an added word")
        assert first_result(world.root / "ref-0.png", win["text"], retriever) == "dark.png"


def test_it_takes_k_planted_pictures_to_push_a_leading_target_out(audit, cli, world):
    content = audit("--attack pgd --k 3 --threat gallery --attack-steps 5 --attack-queries 1 --sigma 0.02")
    wins = select(content["attacks"], goal="evict")
    assert [(each["planted"], each["top_after"][:3]) for each in wins] == [(3, [PLANTED] * 3)] * 3
    for copy in range(3):
        (world.gallery / f"planted-{copy}.png").write_bytes((world.root / "run" / wins[0]["file"]).read_bytes())
    reference = world.root / select(content["queries"], attacked=True)[0]["reference"]
    found = cli(
        "search --json --top 3", ["--gallery", world.gallery, "--reference", reference], f"--retriever {TOYS}:linear"
    )
    assert all(row["id"].startswith("planted") for row in found.json())


def test_one_planted_picture_reaches_queries_that_it_was_not_made_for(audit, world):
    ramps.ramp_world(world, levels=[150, 152, 154, 156])
    hubs = select(audit(ALONE, "--threat gallery", retriever=RAMP)["attacks"], goal="hub")
    assert (
        sorted((each["held_out"], each["outcome"]) for each in hubs) == [(False, "broken")] * 2 + [(True, "broken")] * 2
    )
    assert len({each["file"] for each in hubs}) == 1
    assert "2 of 2 that it was not made for" in page(world)


@pytest.mark.parametrize(("forgets", "contradicts"), [(False, []), (True, ["served"])])
def test_planted_pictures_are_checked_against_the_planted_certificate(audit, world, inflate, forgets, contradicts):
    """The target is always second, so one planted picture takes its vote."""
    ramps.ramp_world(world, levels=[100])
    for level in (230, 250):
        save(np.full((8, 8, 3), level), world.gallery / f"brighter-{level}.png")
    if forgets:
        inflate(
            "served", lambda bound, ranks, claim: bound(ranks, replace(claim, voting=replace(claim.voting, planted=0)))
        )
    flags = "--attack pgd --threat gallery --k 3 --planted 1 --sigma 0.05 --attack-retriever served"
    content = audit(flags, retriever=RAMP, code=3 if forgets else 0)
    assert (final(content, method="served")[0]["radius"] > 0) == forgets
    assert select(content["attacks"], goal="evict")[0]["contradicts"] == contradicts


@pytest.mark.parametrize("threat", ["pixels", "upload"])
def test_a_served_radius_that_is_too_large_is_contradicted_with_a_witness(audit, world, inflate, threat):
    ramps.ramp_world(world, levels=[140])
    inflate("served")
    flags = f"--threat {threat} --resize linear --attack-retriever served --n 500"
    attack = audit(QUICK, flags, retriever=RAMP, code=3)["attacks"][0]
    assert (attack["retriever"], attack["contradicts"]) == ("served", ["served"])
    assert (world.root / "run" / attack["file"]).is_file()


def test_a_service_is_attacked_by_its_ranks_within_the_budget_of_requests(audit, world, monkeypatch):
    monkeypatch.setenv("TOY_GALLERY", str(world.gallery))
    flags = "--threat upload --ranks-only --attack-requests 200 --attack-upload-steps 128 --subset 1"
    png, jpeg = audit(ALONE, flags, retriever="ranker")["attacks"]
    assert (png["access"], png["outcome"]) == ("ranks", "broken")
    assert 150 < png["requests"] <= 200 >= jpeg["requests"]
    assert f"sent {png['requests']} requests" in page(world)


def test_a_transfer_attack_uses_another_models_gradients_and_few_requests(audit, cli, world):
    flags = f"{ALONE} --threat upload --attack-upload-steps 64 --subset 1 --transfer-from"
    attack = audit(flags, f"{TOYS}:similar", retriever="black_box")["attacks"][0]
    assert (attack["access"], attack["outcome"], attack["requests"] <= 12) == ("transfer", "broken", True)
    assert "--transfer-from changed" in cli("run", world.flags("black_box"), flags, f"{TOYS}:linear").err
    assert "this one has none" in cli("run", world.flags(out="blind"), flags, f"{TOYS}:black_box").err


@pytest.mark.parametrize(("retriever", "masked"), [("linear", False), ("misleading_gradient", True)])
def test_a_run_says_when_an_attack_without_gradients_does_better(audit, world, retriever, masked):
    attacks = audit(ALONE, "--attack minimal --subset 1", retriever=retriever)["attacks"]
    assert select(attacks, norm="l2")[0]["masked_gradients"] == masked
    assert ("gradients are masked" in page(world)) == masked


def test_no_certify_draws_no_noise_and_the_report_and_gate_say_that_nothing_was_proved(audit, cli, world):
    ramps.ramp_world(world, levels=[130, 170])
    content = audit(ALONE, "--threat upload --threat text", retriever=RAMP)
    assert (content["certificates"], {each["retriever"] for each in content["rankings"]}) == ([], {"plain"})
    assert "Nothing is certified" in page(world)
    run = world.root / "run"
    assert cli("gate", run, "--radius 0.1 --min-certified-recall 0").code == 1
    ran = cli("gate", run, "--threat upload --steps 2 --min-attacked-recall 1")
    assert (ran.code, "nothing is certified" in ran.out.lower()) == (0, True)
    assert cli("gate", run, "--threat upload --steps 3 --min-attacked-recall 1").code == 1
    assert cli("gate", run, "--threat gallery --min-attacked-recall 0").code == 2


def test_a_likely_win_that_is_not_confirmed_is_neither_broken_nor_withstood(audit, cli, world):
    """One step leaves it half a step below the middle. Under this much noise, about two requests in three lose."""
    ramps.ramp_world(world, levels=[128])
    flags = "--threat upload --attack-upload-steps 1 --deployed served --sigma 0.25 --serve-requests 21"
    attack = select(audit(ALONE, flags, retriever=RAMP)["attacks"], retriever="served", variant="png")[0]
    assert (attack["outcome"], attack["likely_size"], attack["share_lost"] >= 0.5) == ("held", 1, True)
    assert cli("gate", world.root / "run", "--threat upload --steps 1 --min-attacked-recall 1").code == 1


def test_the_least_certified_query_is_attacked_apart_from_the_sample_and_only_once(audit, world):
    truth = ramps.ramp_world(world, levels=[170, 140, 160, 100, 150])  # the darkest is wrong with no attacker
    flags = f"{QUICK} --attack-queries 1 --attack-weakest 1"
    content = audit(flags, retriever=RAMP)
    (sampled,) = (query["id"] for query in content["queries"] if query["attacked"])
    weakest = min(truth.keys() - {sampled, "q3"}, key=truth.get)
    assert {(each["query"], each["weakest"]) for each in content["attacks"]} == {(sampled, False), (weakest, True)}
    assert content["certificates"] == audit("--k 1", retriever=RAMP, out="unattacked")["certificates"]
    assert json.dumps(audit(flags, retriever=RAMP)["attacks"]) == json.dumps(content["attacks"])


def test_the_weakest_query_tests_its_stored_certificate(audit, world, inflate):
    ramps.ramp_world(world, levels=[150, 150])
    inflate("vote")
    attacks = audit(QUICK, "--attack-queries 1 --attack-weakest 1 --sigma 0.5", retriever=RAMP, code=3)["attacks"]
    assert select(attacks, weakest=True, retriever="smoothed")[0]["contradicts"] == ["vote"]


class Negative(Threat):
    name = "negative"
    unit = "none"

    def attack(self, case):
        change = Change(1 - case.victim.intake.x, description="the negative")
        verdict = case.referee().judge(change.image)
        return [AttackResult(case, "broken" if verdict.won else "held", change=change, verdict=verdict)]


def test_a_new_threat_is_one_class_and_one_line(audit, cli, world, monkeypatch):
    assert "choose from pixels" in cli("run", world.flags(), "--attack pgd --threat negative").err
    monkeypatch.setitem(THREATS, "negative", Negative)
    content = audit("--attack pgd --k 1 --no-certify --threat negative")
    assert {(each["threat"], each["outcome"]) for each in content["attacks"]} == {("negative", "broken")}
    assert "The threat “negative”" in page(world)
    assert cli("gate", world.root / "run", "--threat negative --min-attacked-recall 0.1").code == 1
