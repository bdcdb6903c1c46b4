"""The report in Chromium."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from unittest import mock
from xml.etree import ElementTree

import pytest
from axe_playwright_python.sync_playwright import Axe

from reports.html import render
from reports.part import parts
from tests.reports import stories
from tests.reports.conftest import HOSTILE
from tests.support.handmade import attack, result, run_of, upload

PHONE = {"width": 360, "height": 740}


def written(folder, *runs):
    (path := folder / "report.html").write_text(render(runs), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return written(tmp_path_factory.mktemp("plain"), stories.plain())


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    runs = [replace(story(), name=story.__name__) for story in (stories.hardened, stories.contradicted)]
    with mock.patch("reports.figures.drawing.for_page", return_value=b""):
        return written(tmp_path_factory.mktemp("several"), *runs)


def column(page, heading):
    index = page.locator(".queries thead th").all_inner_texts().index(heading)
    return page.locator(f".queries tbody tr:not(.details) > :nth-child({index + 1})").all_inner_texts()


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.path().read_bytes()


def test_the_first_screen_holds_the_headline_the_scorecard_the_picture_the_chart_and_the_advice(open_page, plain):
    page = open_page(plain)
    headline, table, picture, chart, tested, advice = boxes = [
        page.locator(shown).first.bounding_box()
        for shown in (".verdict", ".scorecard", ".example", "[data-name=summary] img", ".checked", ".advice")
    ]
    assert max(box["y"] + box["height"] for box in boxes) <= 800
    assert headline["y"] < table["y"] < min(tested["y"], advice["y"])
    assert table["x"] + table["width"] < min(picture["x"], chart["x"])
    shown = [row.locator("th, td").all_inner_texts() for row in page.locator(".scorecard tbody tr").all()]
    assert shown == parts(stories.plain())[0].tables["scorecard"].rows
    assert page.locator(".example figcaption").all_inner_texts() == ["Original", "Attacked", "Difference, enlarged"]
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


def test_a_finding_holds_its_queries_pictures_and_files_and_names_its_references(open_page, tmp_path, without_charts):
    page = open_page(written(tmp_path, run := stories.attack_only()))
    finding = page.locator("[data-rule='upload/evict']")
    assert "AML.T0015, MITRE ATLAS: Evade AI Model" in finding.inner_text()
    assert finding.locator(".evidence strong").all_inner_texts() == ["q1", "q2", "q3"]
    assert finding.locator(".evidence img").count() == 3
    assert "Attacked" in finding.locator(".case figcaption").all_inner_texts()
    assert downloaded(page, finding.locator(".evidence a").last) == run.blob("attacked/0-0.png")
    page.locator("[data-rule='text/evict'] summary").click()
    assert downloaded(page, page.locator("[data-rule='text/evict'] .case a")) == b"<b>txet</b>"


def test_an_exact_id_comes_first(open_page, tmp_path, without_charts):
    page = open_page(
        written(tmp_path, run_of([result(str(i), 0.9 if i == 7 else 0.1, text="no. 7") for i in range(40)]))
    )
    page.get_by_label("Search").fill("7")
    assert (column(page, "Query")[0], page.locator("output").inner_text()[:8]) == ("7", "25 of 40")


def test_several_runs_give_all_verdicts_first_and_name_their_downloads(open_page, several):
    page = open_page(several)
    verdicts = page.locator(".verdicts .verdict")
    assert [text.split(":")[0] for text in verdicts.all_inner_texts()] == ["hardened", "contradicted"]
    assert verdicts.last.bounding_box()["y"] < 400
    for button in page.locator(".queries tbody button").all():
        button.click()
    names = page.locator("[download]").evaluate_all("all => all.map(each => each.download)")
    assert {name.split("-")[0] for name in names if "comparison" not in name} == {"hardened", "contradicted"}


def test_the_table_opens_on_what_the_verdict_is_about(open_page, several):
    table = open_page(several).locator(".queries").last
    assert table.get_by_label("Results that count").input_value() == "1"
    table.get_by_label("Status").select_option("contradicted")
    assert table.locator("tbody th").all_inner_texts() == ["beaten"]


def test_a_real_run_s_text_stays_text_and_its_disk_stays_private(open_page, run_folder, tmp_path):
    page = open_page(shutil.copy(run_folder / "report.html", tmp_path / "sent-alone.html"))
    assert set(HOSTILE) < set(column(page, "Text"))
    for button in page.locator(".queries tbody button").all():
        button.click()
    assert page.evaluate("window.ran") is None
    assert page.get_by_alt_text("<b>&.png").count()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    source = (run_folder / "report.html").read_text()
    assert [word for word in (run_folder.parent.name, "tests/support", "blip2", "Qwen") if word in source] == []
    link = page.locator(".details a").first
    assert downloaded(page, link) == (run_folder / "attacked" / link.get_attribute("download")).read_bytes()
    assert page.url.endswith("sent-alone.html")
    lines = page.locator("main").inner_text().splitlines()
    lines += page.locator("img").evaluate_all("all => all.map(each => each.alt)")
    naming = [line for line in lines if "offset query" in line]
    assert len(naming) > 10
    assert all("conditional" in line for line in naming)


def test_the_weakest_come_first_and_not_attacked_is_said(open_page, plain):
    page = open_page(plain)
    assert column(page, "Query")[:4] == ["frail", "middling", "sturdy", "barely"]
    for order in (["frail", "middling", "sturdy"], ["middling", "frail", "sturdy"]):
        page.get_by_role("button", name="Plain retriever broken at").click()
        assert column(page, "Query")[:3] == order
        assert column(page, "Plain retriever broken at")[2:] == ["held to 4.6 steps", *["not attacked"] * 4]
    page.get_by_label("Search").fill("OF STURDY")
    assert column(page, "Query") == ["sturdy"]


def test_a_query_opens_by_keyboard(open_page, plain):
    page = open_page(plain)
    page.get_by_label("Search").fill("frail")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "frail":
            break
    page.keyboard.press("Enter")
    shown = set(page.locator(".details figcaption").all_inner_texts())
    assert {"Original", "Should stay: target", "Attacked", "Results before", "Results after"} <= shown
    assert re.search(r"text of frail”\s+Caption: “a frail shoe”", page.locator(".details").inner_text())
    page.keyboard.press("Space")
    assert page.locator(".details").count() == 0


def test_the_filter_and_the_rows_agree_after_back(open_page, plain):
    page = open_page(plain)
    page.get_by_label("Results that count").select_option("1")
    at_one = column(page, "Plain retriever broken at")
    assert "0.144 steps on average" in at_one
    page.goto("about:blank")
    page.go_back()
    assert (page.get_by_label("Results that count").input_value(), column(page, "Plain retriever broken at")) == (
        "1",
        at_one,
    )


def test_charts_and_tables_download(open_page, plain):
    page = open_page(plain)
    table = downloaded(page, page.locator("[download='table-certified.csv']")).decode("utf-8-sig")
    assert next(csv.DictReader(io.StringIO(table)))["Above 0"] == "100% (59–100)"
    data = downloaded(page, page.locator("[download='figure-certified.csv']")).decode("utf-8-sig")
    point = next(csv.DictReader(io.StringIO(data)))
    assert (point["ℓ2 radius (pixels on the 0–1 scale)"], point["Recall (share from 0 to 1)"]) == ("0.0", "1.0")
    chart = downloaded(page, page.locator("[download='figure-certified-1.svg']"))
    assert ElementTree.fromstring(chart).tag.endswith("svg")


def test_a_phone_keeps_the_names_of_rows(open_page, plain):
    page = open_page(plain, viewport=PHONE)
    page.locator(".queries tbody button").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    scrolled = 0
    for frame in page.locator(".scroll").all():
        if not frame.evaluate("frame => (frame.scrollLeft = 9999, frame.scrollLeft > 0)"):
            continue
        scrolled += 1
        name, box = frame.locator("tbody th").first.bounding_box(), frame.bounding_box()
        assert name["x"] == pytest.approx(box["x"], abs=1)
        assert name["width"] < 0.6 * box["width"]
    assert scrolled >= 3


def test_a4_has_every_column(open_page, run_folder, tmp_path):
    page = open_page(run_folder / "report.html", viewport={"width": 688, "height": 1000})  # A4 less its margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 688  # or the printer would shrink or clip it
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.run(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], capture_output=True, check=True).stdout
    printed = re.sub(r"\s", "", text.decode())
    for table in page.locator("table").all():
        assert re.sub(r"\s", "", table.locator("thead").inner_text()) in printed


def test_paper_has_every_row_under_its_headings_and_no_banner_alone(open_page, tmp_path, without_charts):
    runs = [run_of([result(f"query-{i}", attacks=[upload(steps=1)]) for i in range(40)], name) for name in "ab"]
    open_page(written(tmp_path, *runs)).pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.run(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], capture_output=True, check=True).stdout
    sheets = text.decode().split("\f")
    with_rows = [sheet for sheet in sheets if re.search(r"text of query-\d+\s+broken", sheet)]
    assert len(re.findall(r"text of query-\d+\s+broken", "".join(with_rows))) == 80
    assert len(with_rows) > 2
    assert all("Status" in sheet and "broken at" in " ".join(sheet.split()) for sheet in with_rows)
    assert [sheet.count("Does the right result stay") for sheet in sheets if "What next?" in sheet] == [1, 1]


@pytest.mark.parametrize(("scheme", "size"), [("light", {"width": 1280, "height": 800}), ("dark", PHONE)])
def test_the_accessibility_checker_finds_nothing(open_page, several, scheme, size):
    page = open_page(several, color_scheme=scheme, viewport=size)
    page.locator(".queries tbody button").first.click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor").startswith(
        {"light": "rgb(255", "dark": "rgb(20,"}[scheme]
    )
    found = Axe().run(page)
    assert found.violations_count == 0, found.generate_report()


def test_five_thousand_queries_put_only_a_screenful_in_the_page(open_page, tmp_path, without_charts):
    one = result("q", attacks=[attack(broken_at=1.0)])
    results = [one.model_copy(update={"query": one.query.model_copy(update={"id": f"q{i}"})}) for i in range(4999)]
    page = open_page(written(tmp_path, run_of([*results, result("not broken", 0.01)])))
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    assert (column(page, "Query")[0], page.locator("output").inner_text()[:11]) == ("q0", "25 of 5,000")
    page.get_by_role("button", name="Show more").click()
    assert len(column(page, "Query")) == 125
    page.get_by_label("Search").fill("q4998")
    assert column(page, "Query") == ["q4998"]
