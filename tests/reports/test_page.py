"""The report in Chromium."""

from dataclasses import replace

import pytest

from cig_audit.storage.store import read_run
from reports.sections import verdict
from reports.statistics.views import views
from tests.reports.conftest import HOSTILE


def column(page, heading):
    index = page.locator(".queries th").all_inner_texts().index(heading)
    return page.locator(f".queries tbody tr:visible td:nth-child({index + 1})").all_inner_texts()


@pytest.mark.parametrize("width", [1280, 360])
def test_it_fits_the_screen_and_every_picture_loads(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for chart in (
        "Certified recall against radius",
        "Abstention ratio against n",
        "Margins",
        "The offsets' effect",
        "Proof against attack",
    ):
        assert page.get_by_alt_text(chart).count()


def test_users_text_stays_text(page):
    assert set(HOSTILE) < set(column(page, "Text"))
    assert page.evaluate("window.ran") is None
    assert page.get_by_alt_text("<b>&.png").count()


def test_the_table_sorts_and_filters(page):
    page.get_by_role("button", name="quantile radius").click()
    rising = [float(text) for text in column(page, "quantile radius")]
    page.get_by_role("button", name="quantile radius").click()
    assert (
        [float(text) for text in column(page, "quantile radius")]
        == sorted(rising, reverse=True)
        == rising[::-1]
        != rising
    )
    page.get_by_label("Status").select_option("miss")
    assert column(page, "Query") == ["lost"]
    page.get_by_label("Status").select_option("")
    page.get_by_label("Search").fill("SCRIPT")
    assert column(page, "Query") == HOSTILE[:1]
    page.get_by_label("Smoothing").select_option(index=1)
    assert column(page, "Status") == ["certified\nconditional"]


def test_it_opens_with_the_verdict_on_what_is_deployed(page, run_folder):
    first, second = page.locator(".card").all_inner_texts()
    assert first.startswith("The deployed, plain retriever is not certified")
    assert "Attacks of ℓ2 size" in first
    assert "3 of 4 queries" in second
    assert page.get_by_text("A radius covers the smoothed retriever, not the plain one").is_visible()
    run = read_run(run_folder)
    smoothed = next(views(replace(run, settings=run.settings | {"deployed": "smoothed"})))
    assert verdict.findings(smoothed)[0].heading == "The deployed, smoothed retriever"


def test_a_query_offset_is_never_named_without_the_word_conditional(page):
    lines = page.locator("main").inner_text().splitlines() + page.locator("img").evaluate_all(
        "all => all.map(each => each.alt)"
    )
    naming = [line for line in lines if "offset query" in line]
    assert len(naming) > 10
    assert all("conditional" in line for line in naming)
