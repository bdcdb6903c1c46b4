import csv
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from cig_audit.audit.runner import audit
from cig_audit.settings.plans import run_plan
from tests.support.world import TOYS, World

HOSTILE = [
    "<script>window.ran = 1</script>",
    '"><img src=x onerror="window.ran = 1">',
    "=1+1 {{ 7*7 }} $\\frac$ 100% a|b_c",
]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A finished run with attacks and offsets, whose ids, texts and names all try to be more than text."""
    world = World(tmp_path_factory.mktemp("world"))
    (world.gallery / "item-00.png").rename(world.gallery / "<b>&.png")
    rows = [
        [text, f"ref-{i}.png", text, target]
        for i, (text, target) in enumerate(zip(HOSTILE, ("<b>&", "item-01", "item-02"), strict=True))
    ]
    with world.queries.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "reference", "text", "target"], *rows, ["lost", "ref-3.png", "plain words", "item-09"]]
        )
    flags = {
        "gallery": world.gallery,
        "queries": world.queries,
        "retriever": f"{TOYS}:with_text",
        "out": world.root / "a$b_&",
    }
    flags |= {
        "n": 500,
        "k": [1],
        "sigma": [0.1],
        "offset": ["none", "query"],
        "offset_steps": 2,
        "attack": "minimal",
        "attack_steps": 3,
    }
    audit(run_plan(None, flags).runs[0])
    return flags["out"]


@pytest.fixture(scope="module")
def browser():
    found = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert found, "these tests need Chromium; `make test` installs it"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=quiet)


@pytest.fixture
def open_page(browser):
    """Opens a report, and requires that it fetches nothing and raises no error."""
    pages, trouble = [], []

    def open_file(path, **options):
        pages.append(page := browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options))
        page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(path.as_uri())
        return page

    yield open_file
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture
def without_charts(monkeypatch):
    monkeypatch.setattr("reports.figures.drawing.for_page", lambda chart, panel: b"")
