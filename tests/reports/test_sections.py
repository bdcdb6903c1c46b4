"""What the report says, before it is a page."""

import re
from dataclasses import replace

import pytest

from reports.exports import export_files
from reports.page import render
from reports.sections import terminal
from reports.sections.part import parts
from reports.sections.provenance import applied_settings, file_name, without_folders
from reports.sections.summary import SMOOTHING, STEP
from tests.reports import stories
from tests.support import handmade
from tests.support.handmade import METHODS, MethodRecord, attack, result, run_of, upload


def part_of(run):
    (part,) = parts(run)
    return part


def answers(run):
    return {answer.question: f"{answer.text} {answer.command}" for answer in part_of(run).summary.answers}


def rows(table):
    return {table.row_name(row): row[table.names :] for row in table.rows}


@pytest.mark.parametrize("story", [stories.plain, stories.hardened, stories.attack_only, stories.contradicted])
def test_the_first_screen_answers_five_questions_with_no_symbol_or_method(story):
    summary = part_of(story()).summary
    assert len(summary.answers) == 5
    assert summary.answers[-1].command.startswith("cig-audit ")
    words = [summary.headline, summary.example.caption, SMOOTHING, STEP, *(each.text for each in summary.answers)]
    assert re.findall(r"[σαβℓ∞]|\bK\b|quantile|vote|served|radius", " ".join(words)) == []


def test_retrievers_are_compared_at_one_size_and_smoothing_may_buy_nothing():
    part = part_of(stories.plain())
    table = part.same_size.table()
    assert table.columns[3::4] == ["0.287 steps", "4.6 steps"]  # ℓ2 0.125 and 2, over √(3·64²)/255
    assert {name: cells[2::4] for name, cells in rows(table).items()} == {
        "Plain retriever, attacked": ["100% (3 of 3)", "33.3% (1 of 3)"],
        "Smoothed retriever, attacked": ["100% (3 of 3)", "0% (0 of 3)"],
        "Smoothed retriever, proved": ["85.7% (6 of 7)", "0% (0 of 7)"],
    }
    assert "smoothing buys nothing" in " ".join(part.same_size.conclusions())
    assert "smoothing buys nothing" in answers(stories.plain())["What is proved?"]
    assert "The 3 that won needed a larger change than was proved safe." in part.findings[0].sentences


def test_the_smallest_wins_are_of_any_k_and_say_which():
    part = part_of(stories.plain())
    for shown in (part.summary.example, part.findings[0].evidence[0]):
        assert (shown.query.id, shown.attack.k) == ("frail", 1)
        assert "0.144 steps on average pushed the right result out of first place" in shown.caption


def test_results_that_still_hold_the_target_are_not_shown_as_a_win_s():
    run = run_of([result("q", attacks=[attack("smoothed", 1.0, top_after=("target", "a"))])])
    assert part_of(run).findings[0].evidence[0].after == ()
    assert part_of(stories.plain()).findings[0].evidence[0].after == ("a",)


@pytest.mark.parametrize(
    ("story", "name", "sizes"),
    [(stories.plain, "certified", (0, 0.125, 0.25, 0.5)), (stories.hardened, "steps", (0.5, 1, 2, 4))],
)
def test_each_curve_passes_through_its_table(story, name, sizes):
    part = part_of(story())
    curves = {
        (point["panel"], point["series"], point["x"]): point["y"]
        for chart in (name, "vote")
        if chart == name or name == "certified"
        for point in part.charts[chart].records()
    }
    for smoothing, k, method, *cells in part.tables[name].rows:
        for size, cell in zip(sizes, cells, strict=False):
            share = curves[f"K = {k}, {smoothing}", f"certified, {method.split()[0]}", size]
            assert float(cell.split("%")[0]) == pytest.approx(100 * share, abs=0.1)


def test_each_share_names_its_denominator():
    table = part_of(run_of([result("a"), result("b", 0), result("c", None), result("d", None)])).tables["certified"]
    assert rows(table)["σ = 0.25, K = 1, quantile"][::4] == ["25% (1–81)", "50% (1 of 2)"]
    assert "of all 4 queries" in table.caption
    assert "the queries that the method's retriever gets right" in table.caption


def test_a_hardened_run_shows_before_and_after_beside_the_text_alone():
    part = part_of(stories.hardened())
    assert {name: cells[:3] for name, cells in rows(part.same_size.table()).items()} == {
        "Original retriever, attacked": ["100% (4 of 4)", "25% (1 of 4)", "0% (0 of 4)"],
        "Hardened service, attacked": ["100% (4 of 4)", "75% (3 of 4)", "75% (3 of 4)"],
        "Hardened service, proved": ["87.5% (3.5 of 4)", "75% (3 of 4)", "25% (1 of 4)"],
        "The text alone, ignoring the picture": ["25% (1 of 4)"] * 3,
    }
    assert "is right for 87.5% of the queries, and the original retriever for 100%" in next(
        part.same_size.conclusions()
    )
    assert "proved safe against 1 step for 3 of 4" in part.summary.headline
    assert "cig-audit serve run --k 5" in answers(stories.hardened())["What next?"]


def test_a_proof_that_the_text_alone_matches_buys_nothing():
    run = run_of([result("q", 1, covered=True, text_rank=1)], hardened="student", deployed="served")
    assert "its proof buys nothing" in " ".join(part_of(run).same_size.conclusions())
    assert (part_of(run).summary.tone, "cig-audit harden" in answers(run)["What next?"]) == ("unknown", True)


def test_findings_come_worst_first_one_for_each_threat():
    found = part_of(stories.attack_only()).findings
    assert [(each.threat, each.lost) for each in found] == [
        ("gallery", 1),
        ("upload", 0.75),
        ("text", 0.25),
        ("everyday", 0),
    ]
    assert "for 2 of 4 queries, and for 1 of 2 that it was not made for" in found[0].sentences[-1]
    assert rows(found[1].table) == {
        "Plain retriever, as PNG, K = 1": ["16 steps", "3 of 4", "1 step", "2.5 steps", "–"],
        "Plain retriever, as PNG, seeing only the results, K = 1": ["16 steps", "1 of 4", "8 steps", "–", "500"],
    }
    assert rows(found[3].table) == {"Plain retriever, JPEG at quality 75": ["4 of 4", "2 steps", "nothing"]}


def test_the_weakest_queries_are_evidence_but_in_no_share():
    weak = result("weak", attacks=[upload(steps=1, weakest=True)], attacked=False)
    (finding,) = part_of(run_of([result("drawn", attacks=[upload()]), weak])).findings
    assert (finding.table.rows[0][3:5], finding.evidence[0].query.id) == (["0 of 1", "1 step"], "weak")


def test_nothing_is_called_proved_without_certificates_or_after_a_contradiction():
    for run in (stories.attack_only(), stories.contradicted(), replace(stories.hardened(), changed="it drifted")):
        part = part_of(run)
        assert answers(run)["What is proved?"].startswith("Nothing")
        assert not [name for name in rows(part.same_size.table()) if "proved" in name]
        assert "proved" not in {row.status for sheet in part.sheets for row in sheet.rows}
    assert list(terminal.lines(stories.contradicted()))[1].startswith("CONTRADICTION")


def test_a_new_method_or_threat_needs_no_change_here(monkeypatch, without_charts):
    monkeypatch.setattr("reports.exports._chart_files", lambda prefix, chart: ())
    methods = (*METHODS, MethodRecord(name="novel", certifies="mean", summary="A line on it."))
    properties = {"methods": [each.name for each in methods], "method_properties": methods}
    run = run_of([result("q", methods=methods, attacks=[upload(steps=2, threat="audio")])], provenance=properties)
    part = part_of(run)
    assert "certified, novel" in {point["series"] for point in part.charts["certified"].records()}
    assert [finding.threat for finding in part.findings] == ["audio"]
    assert "A line on it." in render([run])
    assert "cohen/novel-sigma0.25-k1-offset-none.tsv" in dict(export_files([run]))


def test_settings_are_those_that_applied_with_nothing_of_the_disk():
    run = stories.plain()
    assert applied_settings(run).keys() == {"sigma", "n", "model", "gallery", "queries", "k", "composer", "text-weight"}
    assert applied_settings(run)["gallery"] == "photos"
    spaced = replace(run, settings={"gallery": "/home/a b/photos"})
    assert without_folders(spaced, "/home/a b/photos/x.png and /srv/y.png: 1/2") == "photos/x.png and y.png: 1/2"
    for location, shown in {
        "google/siglip": "google/siglip",
        "/home/a b/own.py:make": "own.py:make",
        "diffusers:/home/me/unet": "diffusers:unet",
        "ViT-L-14@/home/me/w.pt": "ViT-L-14@w.pt",
        r"C:\Users\me\photos": "photos",
    }.items():
        assert file_name(location) == shown


def test_a_run_that_proves_nothing_says_so_without_a_claim():
    run = run_of([result("q", 0, covered=True)], deployed="smoothed")
    assert "is not proved against even" in answers(run)["What is proved?"]


def test_a_run_without_proofs_always_names_what_it_does_not_cover():
    assert answers(stories.attack_only())["What is not covered?"].startswith("Any attack that is stronger than ours.")


def test_a_win_beyond_the_budgets_counts_as_tried():
    run = run_of([result("q", attacks=[attack(broken_at=40 * handmade.STEP)])])
    (finding,) = part_of(run).findings
    row = dict(zip(finding.table.columns, finding.table.rows[0], strict=True))
    assert row["Most tried"] == row["Smallest win"] == "40 steps on average"
