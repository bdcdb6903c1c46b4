"""What the report says, before it is a page."""

import re
from dataclasses import replace

import pytest

from reports import part as terminal
from reports.details.provenance import applied_settings
from reports.details.queries import example, sheets
from reports.export.paper import export_files
from reports.figures import overlays
from reports.html import render
from reports.measures.views import views
from reports.part import parts
from reports.summary.cautions import not_covered
from tests.reports import stories
from tests.support import handmade
from tests.support.handmade import METHODS, MethodRecord, attack, result, run_of, upload


def part_of(run):
    (part,) = parts(run)
    return part


def said(run):
    return "\n".join(terminal.lines(run))


def rows(table):
    return {table.row_name(row): row[table.names :] for row in table.rows}


def with_facts(run, **facts):
    return replace(run, provenance=run.provenance.model_copy(update=facts))


@pytest.mark.parametrize("story", [stories.plain, stories.hardened, stories.attack_only, stories.contradicted])
def test_the_first_screen_names_no_method_and_the_page_keeps_to_the_manual_s_words(story, without_charts):
    assert re.findall(r"[σαβ∞]|\bK\b|quantile|radius", said(story()).partition("Does")[2]) == []
    page = re.sub(r"(?s)data:[^\"]*|<script>.*</script>|<dl>.*?</dl>", "", render([story()]))
    assert re.findall(r"(?i)proved|proof|hardened (?:service|retriever|model)|deployed plain|your search", page) == []


@pytest.mark.parametrize("covered", [True, False])
def test_the_page_denies_steps_of_the_upload_only_where_it_gives_none(covered, without_charts):
    """A stock resize is covered for an upload that is already of the model's size."""
    page = render([run_of([result("q", covered=covered)])])
    assert ("Radii are not given in steps" in page, "with no resampling" in page) == (not covered, covered)


def test_a_loss_that_only_k_1_shows_is_what_the_report_opens_on():
    part = part_of(run_of([result("q", ks=(1, 5), attacks=[upload(steps=2), upload(k=5)])], k=[1, 5]))
    assert (part.verdict.question, example(part.card).attack.k) == ("Does the right result stay in first place?", 1)
    assert (sheets(part.card)[0].k, sheets(part.card)[0].rows[0].status.name) == (1, "broken")


def test_a_query_that_lost_3_requests_of_4_is_unconfirmed_everywhere():
    doubtful = upload("served", likely_size=2, share_lost=0.75, judged_on=4)
    part = part_of(run_of([result("q", 0.6, covered=True, attacks=[doubtful])], hardened="s", deployed="served"))
    assert rows(part.tables["scorecard"])["Defended retriever"][1:4:2] == ["1 of 1", "0 of 1 (1 unconfirmed)"]
    assert sheets(part.card)[0].rows[0].cells[-1].text == "unconfirmed at 2 steps"
    assert part.threats["upload"].records()[0]["Unconfirmed"] == "1"
    assert ("unconfirmed" in part.verdict.detail, part.verdict.tone) == (True, "unknown")


def test_what_was_not_tried_is_neither_held_nor_blue(monkeypatch):
    monkeypatch.setattr("reports.summary.verdict.shortfalls", lambda card: [])

    def run_with(*attacks):
        return run_of([result("q", 0.6, covered=True, attacks=[upload("served"), *attacks])], hardened="s")

    assert part_of(run_with()).verdict.tone == "good"
    no_text_tried = attack("served", threat="text", norm="edits", largest_budget=0)
    not_run = run_with(upload("served", access="ranks", outcome="not-run"))
    cut_short = with_facts(run_with(), untried=199)
    for run in (run_with(no_text_tried), not_run, cut_short):
        assert part_of(run).verdict.tone == "unknown"
    assert "left 199 of 200 queries untried" in said(cut_short)
    assert rows(part_of(not_run).tables["scorecard"])["Defended retriever"][:3] == ["1 of 1", "not tried", "1 of 1"]
    assert rows(part_of(cut_short).tables["scorecard"])["Defended retriever"][:3] == ["1 of 1 (199 left out)"] * 3


def test_results_that_still_hold_the_target_are_not_shown_as_a_win_s():
    run = run_of([result("q", attacks=[attack("smoothed", 1.0, top_after=("target", "a"))])])
    assert example(part_of(run).card).after == ()
    assert example(part_of(stories.plain()).card).after == tuple("abcde")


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
        for point in part.charts[chart].points()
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


@pytest.mark.parametrize("kind", stories.KINDS)
def test_where_nothing_is_sampled_nothing_speaks_of_sampling(kind, monkeypatch):
    monkeypatch.setattr("reports.figures.drawing.figure", lambda chart: chart)
    monkeypatch.setattr("reports.figures.drawing.for_page", lambda chart, panel: b"")
    monkeypatch.setattr(
        "reports.figures.drawing.encoded", lambda chart, form, outlines=True: repr(chart.title).encode()
    )
    run = stories.of_kind(stories.hardened(deployed="served", offset=["none"]), kind)
    page = re.sub(r"(?s)data:[^\"]*|<script>.*</script>", "", render([run]))
    files = dict(export_files([run]))
    exported = [*files, *(data.decode() if isinstance(data, bytes) else data for data in files.values())]
    for text in (page, said(run), *exported):
        assert re.findall(r"(?i)[σαβ]|sigma|alpha|beta|\bn =|,n,|sampl|nois[ey]|smooth(?!ing\b)", text) == []
    assert stories.KINDS[kind]["words"] in page
    assert "certified against 1 step for 3 of 4 queries, where the text alone gets 1 of 4." in page
    assert {"figure-summary.csv", "figure-steps.csv", "figure-certified.csv", "cohen/deterministic-k5.tsv"} < set(files)


def test_queries_with_no_target_give_agreement_or_say_what_an_old_run_proved():
    results = [result(f"q{i}", 0.6 * i, covered=True, hits=8 * i, targets=()) for i in (0, 1)]
    run = run_of(results, hardened="student", deployed="served", attack="none")
    assert "Does the plain retriever's first result stay in first place?" in said(run)
    assert rows(part_of(run).tables["scorecard"])["Defended retriever"][0] == "1 of 2"
    assert part_of(run).charts["summary"].y.label == "Agreement with plain at K = 1"
    old = with_facts(run, unlabelled_target="own")
    assert "Does each retriever's own first result stay in first place?" in said(old)
    assert part_of(old).verdict.tone == "unknown"


def test_a_page_of_results_is_proved_against_planted_pictures():
    results = [result(f"q{rank}", 0.6, ks=(10,), covered=True) for rank in (1, 7, 8, 10)]
    for i, rank in enumerate((1, 7, 8, 10)):
        plain, other = results[i].rankings
        results[i] = results[i].model_copy(update={"rankings": [plain.model_copy(update={"rank": rank}), other]})
    table = part_of(run_of(results, k=[10], planted=3)).tables["planted"]
    assert table.columns[1:] == ["0 planted", "1 planted", "3 planted", "5 planted"]
    assert [row[1:] for row in table.rows] == [["100%", "75%", "50%", "25%"], ["–", "–", "100%", "–"]]


def test_an_item_that_wins_too_many_queries_raises_an_alarm_and_leads_to_a_scan():
    run = run_of([result(f"q{i}", targets=(f"own-{i}",)) for i in range(12)], provenance={"folder": "runs/a b"})
    assert 'The gallery item "target" came first for 12 of 12' in said(run).splitlines()[1]
    assert part_of(run).advice.commands == ("cig-audit scan 'runs/a b/local.toml' --out 'runs/a b-scan'",)


def test_each_threat_has_a_table_with_the_attacks_that_failed_too():
    found = part_of(stories.attack_only()).threats
    assert found["gallery"].records()[1]["Broken"] == "2 of 4; 1 of 2 that it was not made for"
    assert rows(found["upload"]) == {
        "Plain retriever, as PNG, K = 1": ["16 steps", "3 of 4", "1 step", "2.5 steps", "–"],
        "Plain retriever, as PNG, seeing only the results, K = 1": ["16 steps", "1 of 4", "8 steps", "–", "500"],
    }


def test_the_weakest_queries_are_evidence_but_in_no_share():
    weak = result("weak", attacks=[upload(steps=1, weakest=True)], attacked=False)
    part = part_of(run_of([result("drawn", attacks=[upload()]), weak]))
    assert (part.threats["upload"].rows[0][3:5], example(part.card).query.id) == (["0 of 1", "1 step"], "weak")


def test_nothing_is_called_certified_without_certificates_or_after_a_contradiction():
    for run in (stories.attack_only(), stories.contradicted(), replace(stories.hardened(), changed="it drifted")):
        part = part_of(run)
        assert "is certified against" not in said(run)
        assert {cell for row in part.tables["scorecard"].rows[:-1] for cell in row[3::2]} == {"not tried"}
        assert not [point for point in part.charts["summary"].points() if "certified" in point["series"]]
        assert "certified" not in {row.status.name for sheet in sheets(part.card) for row in sheet.rows}
    assert list(terminal.lines(stories.contradicted()))[1].startswith("CONTRADICTION")


def test_the_trend_follows_the_labels_in_the_order_of_starting():
    def run_at(day, label, steps):
        one = result("q", steps * handmade.STEP, covered=True, attacks=[upload("served", steps=int(steps) + 1)])
        facts = {"label": label, "started": f"2026-01-0{day}"}
        return run_of([one], f"run-{day}", facts, hardened="student", deployed="served")

    runs = [run_at(2, "0123abc" + "f" * 33, 0.5), run_at(1, "v1.0", 2.5), run_at(3, "", 2.5)]
    runs.append(replace(run_at(4, "void", 2.5), changed="it drifted"))
    points = list(overlays.trend([view for run in runs for view in views(run)]).points())
    for series in ("certified at 1 step", "deployed, attacked at 1 step"):
        assert [(each["x"], each["y"]) for each in points if each["series"] == series] == [("v1.0", 1), ("0123abc", 0)]
    assert not overlays.trend([*views(runs[0]), *views(runs[0])]).panels


def test_a_new_method_or_threat_needs_no_change_here(monkeypatch, without_charts):
    monkeypatch.setattr("reports.export.paper._chart_files", lambda *arguments: ())
    methods = (*METHODS, MethodRecord(name="novel", certifies="mean", summary="A line on it."))
    properties = {"methods": [each.name for each in methods], "method_properties": methods}
    run = run_of([result("q", methods=methods, attacks=[upload(steps=2, threat="audio")])], provenance=properties)
    part = part_of(run)
    assert "certified, novel" in {point["series"] for point in part.charts["certified"].points()}
    assert list(part.threats) == ["audio"]
    assert "A line on it." in render([run])
    assert "cohen/novel-sigma0.25-k1-offset-none.tsv" in dict(export_files([run]))


def test_a_request_s_own_certificate_has_fewer_limits_than_the_audit_s():
    run = run_of([result("q", covered=True, excluded=("a",)), result("other size")], hardened="student", planted=2)
    audited, own = (list(not_covered(run, run.deployed, audited)) for audited in (True, False))
    beyond = " ".join(each for each in audited if each not in own)
    assert all(words in beyond for words in ("more than 2 planted", "own picture (1 query)", "resize of 1 query"))
    assert [each.split()[:2] for each in own] == [["A", "larger"], ["Many", "tries:"]]


def test_settings_are_those_that_applied():
    of_a_model = applied_settings(run_of([result("q")], attack="none"))
    assert {"model", "text-weight", "sigma", "n"} <= of_a_model.keys()
    assert not of_a_model.keys() & {"fusion", "offset-rate", "attack-steps", "threat", "split", "out", "device"}
    of_a_service = applied_settings(run_of([result("q")], service={"url": "https://shop.example/search"}))
    assert not of_a_service.keys() & {"model", "precision", "text-weight", "attack-edits"}
    assert {"service", "attack-steps"} <= of_a_service.keys()


@pytest.mark.parametrize("item", ["/home/a secret/x.png", r"C:\secret\x.png", "https://cdn.example/x.png?sig=secret"])
def test_a_gallery_id_tells_nothing_of_a_disk_or_a_key(item, without_charts):
    page = render([run_of([result("q", targets=(item,), attacks=[upload(steps=1, top_after=("a",))])])])
    assert ("secret" in page, 'x.png"' in page) == (False, True)

    won_by_it = []
    for i in range(8):
        each = result(f"q{i}")
        query = each.query.model_copy(update={"reference": f"r{i}"})
        rankings = [ranking.model_copy(update={"top": (item,)}) for ranking in each.rankings]
        won_by_it.append(each.model_copy(update={"query": query, "rankings": rankings}))
    page = render([run_of(won_by_it, provenance={"gallery_size": 1000})])
    assert ("secret" in page, "x.png&#34; came first" in page) == (False, True)


def test_a_win_beyond_the_budgets_counts_as_tried():
    run = run_of([result("q", attacks=[attack(broken_at=40 * handmade.STEP)])])
    (row,) = part_of(run).threats["pixels"].records()
    assert row["Most tried"] == row["Smallest win"] == "40 steps on average"
