"""The first screen, the order of the queries, and when serving is advised."""

import re
from dataclasses import replace

import pytest

from reports import part as terminal
from reports.details.queries import example, sheets, weakest
from reports.findings import findings_of
from reports.html import render
from reports.part import parts
from reports.records import ServedAnswers
from reports.summary.advice import shortfalls
from tests.reports import stories
from tests.support.handmade import METHODS, STEP, STUDENT, attack, result, run_of, stored, upload


def part_of(run):
    (part,) = parts(run)
    return part


def cells(run):
    return {row[0]: row[1:] for row in part_of(run).tables["scorecard"].rows}


def statuses(run):
    return [(run.results[row.index].query.id, row.status.name) for row in sheets(part_of(run).card)[0].rows]


def test_rows_are_retrievers_and_columns_are_attacked_and_certified_at_each_size():
    assert part_of(stories.hardened()).tables["scorecard"].columns == [
        "Retriever",
        "No attacker",
        *(f"{size}, {measure}" for size in ("1 step", "4 steps", "16 steps") for measure in ("attacked", "certified")),
    ]
    assert cells(stories.hardened()) == {
        "Plain retriever": ["4 of 4", "1 of 4", "not tried", "0 of 4", "not tried", "0 of 4", "not tried"],
        "Defended retriever": ["3.5 of 4", "3 of 4", "3 of 4", "2 of 4", "0 of 4", "0 of 4", "0 of 4"],
        "The text alone": ["1 of 4"] * 7,
    }


def test_smoothing_is_tabled_in_its_own_norm_and_a_column_shares_its_queries():
    """Both retrievers also faced ℓ∞ attacks, at which no ℓ2 certificate of 0.3 counts."""
    each_value = [attack(each, norm="linf", largest_budget=8 / 255) for each in ("plain", "smoothed")]
    drawn = result("drawn", 0.3, text_rank=1, attacks=[*each_value, attack(), attack("smoothed")])
    run = run_of([drawn, result("other", 0.1, text_rank=9)], attack_linf=[1, 8])
    assert part_of(run).tables["scorecard"].columns[2::2] == [
        f"{steps} steps (ℓ2 = {radius}), attacked" for steps, radius in ((0.144, 0.0625), (0.576, 0.25), (4.61, 2))
    ]
    assert cells(run)["Defended retriever"][1:5] == ["1 of 1", "2 of 2", "1 of 1", "1 of 2"]
    assert cells(run)["The text alone"][:3] == ["1 of 2", "1 of 1", "1 of 2"]
    assert "certified against 0.144 steps (ℓ2 = 0.0625) for 2 of 2 queries" in part_of(run).verdict.detail


def test_certificates_that_end_below_every_budget_still_get_a_column():
    radii = (0.01, 0.0205, 0.03, 0)
    run = run_of([result(f"q{i}", radius, attacks=[attack(), attack("smoothed")]) for i, radius in enumerate(radii)])
    assert part_of(run).tables["scorecard"].columns[3] == "0.0472 steps (ℓ2 = 0.0205), certified"
    assert cells(run)["Defended retriever"][1:5] == ["not tried", "2 of 4", "4 of 4", "0 of 4"]
    assert "(ℓ2 = 0.0205) for 2 of 4 queries" in part_of(run).verdict.detail


def test_the_median_does_not_push_out_one_step_where_some_query_is_certified_there():
    broken = [upload("served", 8)]
    queries = [result(f"q{i}", steps * STEP, covered=True, attacks=broken) for i, steps in enumerate((0.5, 0.5, 3))]
    assert "certified against 1 step for 1 of 3" in part_of(run_of(queries, hardened="student")).verdict.headline


def test_a_certificate_in_steps_is_not_set_against_an_attack_on_average():
    """The deterministic bound's steps limit each value, and are far more than its ℓ2 radius allows on average."""
    one = result("q", 0.1, covered=True, attacks=[attack("served", 0.5)])
    rows = [row.model_copy(update={"upload_steps": 4}) for row in one.certificates]
    run = stories.of_kind(run_of([one.model_copy(update={"certificates": rows})], hardened="student"), "bounded")
    assert cells(run)["Defended retriever"][2::2] == ["1 of 1", "0 of 1", "0 of 1"]


def test_the_terminal_and_the_gate_show_the_same_table(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # a narrow terminal folds the rows
    run = stories.hardened()
    gate = "--k 5 --steps 1 --min-certified-recall 0.5 --markdown"
    assert cli("gate", stored(run, tmp_path), gate, tmp_path / "gate.md").code == 0
    assert max(len(line) for line in terminal.lines(stories.plain()) if "not tried" in line or "─" in line) <= 100
    printed = [" ".join(line.split()) for line in terminal.lines(run)]
    for name, row in cells(run).items():
        assert " ".join([name, *row]) in printed
        assert f"| {' | '.join([name, *row])} |" in (tmp_path / "gate.md").read_text().splitlines()


def test_the_headline_gives_the_figure_of_the_budget_and_not_of_its_smallest_win():
    """Three wins, each a hair apart, within the budget of 0.5."""
    sizes = (0.4990, 0.4995, 0.5, None)
    run = run_of([result(f"q{i}", attacks=[attack(broken_at=size)]) for i, size in enumerate(sizes)])
    assert cells(run)["Plain retriever"][3] == "1 of 4"
    assert part_of(run).verdict.headline == (
        "An attack of 1.15 steps (ℓ2 = 0.5) leaves the plain retriever right for 1 of 4 attacked queries, down from 4."
    )
    assert findings_of(run)[0].summary.endswith("plain retriever for 3 of 4 attacked queries.")


@pytest.mark.parametrize(
    ("others", "sentence"),
    [
        ([upload(steps=3, variant="jpeg", survives_jpeg=True)], "Saved as a JPEG, another change of 3 steps wins."),
        ([upload(variant="jpeg"), upload("served", 3, variant="jpeg")], "Saved as a JPEG, this change no longer wins."),
    ],
)
def test_a_file_that_fails_as_a_jpeg_does_not_hide_the_attack_that_won_as_one(others, sentence):
    run = run_of([result("q", attacks=[upload(steps=1, survives_jpeg=False), *others])])
    assert example(part_of(run).card).caption.endswith(sentence)


def test_lines_that_share_an_axis_share_their_queries():
    """Only the two queries that are right were drawn for attack."""
    drawn = [result(f"q{i}", 0.6, covered=True, text_rank=9, attacks=[upload("served", 4)]) for i in range(2)]
    others = [result(f"wrong-{i}", None, covered=True, hits=0, text_rank=1) for i in range(2)]
    points = part_of(run_of([*drawn, *others], hardened="student")).charts["summary"].points()
    assert {(each["panel"], each["series"]): each["y"] for each in points if each["x"] == 0} == {
        ("2 of the queries", "Defended retriever, certified"): 1,
        ("2 of the queries", "Defended retriever, attacked (2 queries)"): 1,
        ("2 of the queries", "The text alone"): 0,
        ("All queries", "Defended retriever, certified"): 0.5,
        ("All queries", "The text alone"): 0.5,
    }


@pytest.mark.parametrize(
    ("attacks", "line"),
    [
        ([upload("served", 4)], "Attacks tested 1 of the 2 certificates, and none fell."),
        ([upload("served", 1, contradicts=["served"])], "Attacks tested 1 of the 2 certificates, and 1 fell."),
        ([upload(steps=1), upload("served", outcome="not-run")], "No attack tested the 2 certificates."),
    ],
)
def test_one_line_counts_the_certificates_that_were_attacked_and_that_fell(attacks, line):
    uncertified = result("none", 0, covered=True, attacks=[upload("served", 1)])
    queries = [result("a", 0.6, covered=True, attacks=attacks), result("b", 0.6, covered=True), uncertified]
    assert part_of(run_of(queries, hardened="student")).card.certificates_attacked == line


def of_every_status():
    text = attack("served", 0, threat="text", norm="edits", edits=1)
    return run_of(
        [
            result("wrong", None, covered=True, hits=0),
            result("strong", 9 * STEP, covered=True),
            result("by a text", 5 * STEP, covered=True, attacks=[upload("served"), text]),
            result("weak", 0.5 * STEP, covered=True),
            result("right, but a miss", None, covered=True),
            result("late", 3 * STEP, covered=True, attacks=[upload("served", 8)]),
            result("early", 0, covered=True, attacks=[upload("served", 1)]),
            result("middling", 2 * STEP, covered=True),
        ],
        hardened="student",
    )


def test_the_broken_come_first_and_each_status_is_told_apart():
    assert statuses(of_every_status()) == [
        ("early", "broken"),
        ("late", "broken"),
        ("by a text", "broken"),
        ("right, but a miss", "no certificate"),
        ("weak", "under 1 step"),
        ("middling", "certified"),
        ("strong", "certified"),
        ("wrong", "wrong"),
    ]
    causes = [row.status.cause for row in sheets(part_of(of_every_status()).card)[0].rows]
    assert causes[1:3] == ["defended retriever, by changed files", "defended retriever, by changed texts"]
    assert causes[-1] == "defended retriever, with no attacker"


def test_a_broken_defence_is_called_broken_even_where_the_plain_retriever_is_deployed():
    attacks = [attack(), attack("smoothed", 0.5)]
    run = run_of([result("only the defence", 0, attacks=attacks), result("plain", 0.6, attacks=[attack(broken_at=2)])])
    assert statuses(run) == [("plain", "broken"), ("only the defence", "broken")]


def test_the_weakest_that_are_attacked_are_the_table_s_first_and_stay_so_once_attacked():
    run = of_every_status()
    assert [run.results[each].query.id for each in weakest(run)] == ["right, but a miss", "weak", "middling", "strong"]
    done = result("weak", 0.5 * STEP, covered=True, attacks=[upload("served", 1, weakest=True)], attacked=False)
    later = run_of([done if each.query.id == "weak" else each for each in run.results], hardened="student")
    assert weakest(later) == weakest(run)


def shop(count=40, certified=30, lost=0, by_text=5, plain_breaks=1, student=STUDENT, settings=(), **query):
    """Of the queries, the first are certified at 3 steps, and the last are wrong under the student."""
    queries = [
        result(
            f"q{i}",
            3 * STEP if i < certified else 0,
            ks=(5,),
            covered=True,
            hits=0 if i >= count - lost else 8,
            text_rank=by_text and (1 if i < by_text else 9),
            attacks=[] if plain_breaks == "not attacked" else [upload(steps=plain_breaks, k=5), upload("served", k=5)],
            **query,
        )
        for i in range(count)
    ]
    return run_of(queries, k=[5], hardened="student", provenance={"student": student}, **dict(settings))


def test_serving_is_advised_where_all_three_conditions_hold():
    part = part_of(shop())
    assert part.advice.commands[0] == "cig-audit serve run --k 5"
    assert part.verdict.tone == "good"
    assert not shortfalls(part_of(stories.of_kind(shop(), "bounded")).card)
    assert not shortfalls(part_of(shop(plain_breaks=2)).card)  # at two steps, though not at one


@pytest.mark.parametrize(
    ("run", "reason", "mend"),
    [
        (lambda: shop(plain_breaks="not attacked"), "plain retriever was not attacked", "--threat upload"),
        (
            lambda: shop(plain_breaks=None),
            "kept 40 of 40 queries, and the certificates cover no more",
            "Keep the plain retriever",
        ),
        (
            lambda: shop(plain_breaks=4),
            "kept 40 of 40 queries, and the certificates cover no more",
            "Keep the plain retriever",
        ),
        (lambda: shop(by_text=30), "30 of 40 queries, which does not beat the text alone (30)", "--tuning"),
        (lambda: shop(by_text=25), "beats the text alone (25) only within chance", "Audit more queries"),
        (lambda: shop(by_text=None), "does not beat the best fixed list (40)", "--images"),
        (lambda: shop(150, 73, lost=55), "right for 95 of 150 queries, and the plain retriever for 150", "--keep 1"),
        (lambda: shop(lost=2), "honest users may lose up to 13 points", "Audit more queries"),
        (lambda: shop(10, 10, by_text=1), "honest users may lose up to 17 points", "Audit more queries"),
        (lambda: shop(trained_on=True), "trained or tuned on every one", "Audit more queries"),
    ],
)
def test_otherwise_the_condition_that_fails_is_named_with_what_might_mend_it(run, reason, mend):
    part = part_of(run())
    assert len(part.advice.reasons) == 1 and reason in part.advice.reasons[0]
    assert mend in " ".join([part.advice.text, *part.advice.commands])
    assert part.verdict.tone != "good"
    for text in (*part.advice.commands, part.advice.text, *(each.remedy for each in findings_of(part.view.run))):
        assert "cig-audit serve" not in text and "Serve " not in text


def test_a_service_whose_text_alone_is_unknown_is_not_advised():
    run = with_no_targets([0, 1, 2, 3, 4])
    only_ranks = run.provenance.model_copy(update={"method_properties": METHODS[1:], "student": None})
    run = replace(run, provenance=only_ranks.model_copy(update={"methods": ("vote", "served")}))
    assert "does not tell what the text alone gets" in part_of(run).advice.reasons[0]


def test_queries_that_were_trained_on_do_not_count_towards_the_advice():
    seen = [result(f"seen-{i}", 3 * STEP, ks=(5,), covered=True, text_rank=9, trained_on=True) for i in range(40)]
    run = run_of([*seen, *shop(certified=5).results], k=[5], hardened="student")
    assert "certified for 5 of 40 queries, which does not beat the text alone (5)" in part_of(run).advice.reasons[0]


def with_no_targets(shown):
    """Each query has results of its own. `shown` are the places among them that the defended retriever fills in."""
    queries = []
    for i, each in enumerate(shop(by_text=None, targets=()).results):
        items = tuple(f"{i}-{place}" for place in range(9))
        plain, own = (one.model_copy(update={"target": items[0], "top": items}) for one in each.rankings)
        served = ServedAnswers(k=5, requests=1, hits=1, top=[items[place] for place in shown])
        queries.append(each.model_copy(update={"rankings": [plain, own.model_copy(update={"served": [served]})]}))
    return run_of(queries, k=[5], hardened="student")


def test_with_no_targets_the_cost_is_what_goes_of_the_plain_retriever_s_first_three():
    assert cells(with_no_targets([2, 1, 0, 7, 8]))["The best fixed list"][0] == "5 of 40"
    assert part_of(with_no_targets([2, 1, 0, 7, 8])).advice.text.startswith("Serve ")
    advice = part_of(with_no_targets([0, 3, 4, 5, 6])).advice
    assert "it keeps 33.3% of the plain retriever's first 3 results" in advice.reasons[0]
    assert advice.commands == ("cig-audit run run/local.toml --k 5 --keep 3 --out run-keep-3",)


@pytest.mark.parametrize("deployed", ["plain", "served"])
def test_a_student_that_ignores_the_picture_is_called_no_defence(deployed, without_charts):
    run = shop(student=STUDENT.model_copy(update={"ignores_picture": True}), settings={"deployed": deployed})
    part = part_of(run)
    assert "This student ignores the picture, so it is no defence" in part.verdict.headline + part.verdict.detail
    assert part.verdict.tone != "good" and part.advice.commands == ()
    assert "defended" not in render([run]).lower()


def test_a_first_audit_leads_with_the_attack_on_the_plain_retriever_and_shows_both_lists(without_charts):
    run = with_no_targets([0, 3, 4, 5, 6])
    part = part_of(replace(run, settings=run.settings | {"deployed": "plain"}))
    assert part.verdict.headline.startswith("An attack of 1 step leaves the plain retriever right for 0 of 40")
    _, *compared = render([part.view.run]).partition('class="aside"')[0].split('class="strip compared"')
    assert len(compared) == 4
    assert re.findall(r'alt="(\d-\d)|<figcaption>(\w+) retriever', compared[1]) == [
        *((f"1-{place}", "") for place in (0, 1, 2, 3, 4)),
        ("", "Plain"),
        *((f"1-{place}", "") for place in (0, 3, 4, 5, 6)),
        ("", "Defended"),
    ]
