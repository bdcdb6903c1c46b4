"""The server's page in Chromium."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.chromium import chromium
from tests.support.serving import audited, bounded_student, served_by, serving
from tests.support.world import World, final

HOSTILE = "<img src=x onerror=window.ran=1> #&?.png"
DROP = """bytes => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png", { type: "image/png" }));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
BACKGROUND = "getComputedStyle(document.body).backgroundColor"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    (world.gallery / "item-05.png").rename(world.gallery / HOSTILE)
    others = (f"q{i},ref-{i}.png,query {i},item-{i:02}" for i in (1, 2, 4, 6, 7, 8, 9))
    world.ask("own,item-00,like this,item-03", *others)
    world.run = audited(world, "linear", hardened=bounded_student(world), keep=1, k=[3])
    return world


@dataclass
class Visit:
    """A phone that has the page open, of a server with a token."""

    page: object
    retriever: object
    asked: list  # the picture, texts, exclusions and answer of each search
    server: ExitStack

    def __post_init__(self):
        self.status, self.results = self.page.get_by_role("status"), self.page.locator("#results li")

    def sign_in(self):
        expect(self.status).to_have_text("This service needs a token.")
        self.page.get_by_label("Token").fill("s3cret")
        self.search("Choose a photo first.")

    def search(self, status="Answered"):
        self.page.get_by_role("button", name="Search", exact=True).click()
        expect(self.status).to_contain_text(status)

    def try_example(self, text):
        self.page.get_by_role("button", name=text).click()
        expect(self.page.locator("#target")).to_be_visible()


@pytest.fixture
def visit(browser, shop, monkeypatch):
    retriever, asked, trouble = served_by(shop.run), [], []
    answer = retriever.answer

    def recorded(image, text, **named):
        asked.append((image, text, named["exclude"], answer(image, text, **named)))
        return asked[-1][-1]

    monkeypatch.setattr(retriever, "answer", recorded)
    with ExitStack() as server, browser.new_page(viewport={"width": 360, "height": 640}) as page:
        address = str(server.enter_context(serving(retriever, "s3cret")).base_url)
        page.on("pageerror", trouble.append)
        page.on("request", lambda sent: address in sent.url or trouble.append(sent.url))
        page.goto(address)
        visit = Visit(page, retriever, asked, server)
        visit.sign_in()
        yield visit
    assert trouble == []


@pytest.fixture
def remove(shop, tmp_path):
    """Takes files away until the test ends."""
    with ExitStack() as stack:
        yield lambda file: stack.callback(file.rename(tmp_path / file.name).rename, file)


def test_a_user_searches_and_meets_a_server_that_hangs_and_stops(visit, shop):
    page, results = visit.page, visit.results
    page.evaluate(DROP, list((shop.root / "ref-5.png").read_bytes()))
    page.keyboard.type("is red ü")
    page.keyboard.press("Enter")
    expect(results.locator("img:visible")).to_have_count(3)
    _, texts, _, answer = visit.asked[-1]
    certificate = f"Certified: stays under any change of up to {answer.results[0].steps:g} steps"
    assert results.first.inner_text().splitlines() == [HOSTILE, "Kept from your search", certificate, "Leave this out"]
    assert texts == ["is red ü"]
    assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, pytest.approx(360)]
    light = page.evaluate(BACKGROUND)
    page.emulate_media(color_scheme="dark")
    assert (page.evaluate(BACKGROUND) != light, Axe().run(page).violations_count) == (True, 0)

    page.get_by_label("Photo").set_input_files(shop.queries)  # a new photo takes the old request's traces away
    expect(page.locator("#results li, #excluded li")).to_have_count(0)
    visit.search("not a readable image")

    page.clock.install()
    page.route("**/guarantee", lambda route: None)  # it hangs
    visit.search("Searching…")
    page.clock.run_for(6000)
    expect(visit.status).to_have_text(re.compile(r"No answer after \d+ s"))
    page.unroute_all()
    visit.server.close()
    visit.search("cannot be reached")


def test_only_a_whole_step_counts_and_the_page_says_where_each_result_came_from(visit, monkeypatch):
    visit.try_example("query 1")
    real = visit.asked[-1][-1]
    assert [each.plain for each in real.results] == [True] * 3  # this student is its teacher
    changes = ({"steps": 1.0}, {"steps": 0.5, "plain": True}, {"steps": 0.0, "plain": False})
    results = [each.model_copy(update=change) for each, change in zip(real.results, changes, strict=True)]
    monkeypatch.setattr(visit.retriever, "answer", lambda *_, **named: real.model_copy(update={"results": results}))
    visit.search()
    expect(visit.page.locator("#summary")).to_have_text("Certified at one step or more: 1 of 3 results")
    expect(visit.page.locator("#answer")).to_contain_text("Certified means stable, not right.")
    assert [each.splitlines()[-3:-1] for each in visit.results.all_inner_texts()] == [
        ["The target · Kept from your search", "Certified: stays under any change of up to 1 step"],
        ["Your search gave it too", "Not certified: one step might remove it"],
        ["Added by the guard", "Not certified: one step might remove it"],
    ]


def test_each_example_shows_its_target_and_certificate(visit, shop):
    steps = {row["query"]: row["upload_steps"] for row in final(shop.results())}
    assert steps["own"] == 0 < steps["q1"] - 1
    certificate = f"Certified at {int(100 * steps['q1']) / 100:g} steps"
    expect(visit.page.get_by_role("button", name="query 1")).to_contain_text(f"Target: item-01.png{certificate}")
    expect(visit.page.get_by_role("button", name="like this")).to_contain_text("Target: item-03.pngNot certified")
    visit.try_example("like this")
    assert visit.asked[-1][1:3] == (["like this"], ["item-00.png"])
    expect(visit.page.locator("#target")).to_contain_text("item-03.png")


def test_a_double_click_leaves_out_one_result_and_keeps_the_photo(visit, shop):
    visit.page.get_by_label("Photo").set_input_files(photo := shop.root / "ref-5.png")
    visit.search()
    visit.results.first.get_by_role("button").dblclick(delay=150)
    expect(visit.status).to_contain_text("Answered")
    expect(visit.results.filter(has_text=HOSTILE)).to_have_count(0)
    assert [each[::2] for each in visit.asked] == [(photo.read_bytes(), []), (photo.read_bytes(), [HOSTILE])]


def test_after_back_the_audit_and_the_examples_are_the_servers_present_ones(visit, shop, remove):
    """A product that one query wants is removed, and so are another query's own picture and a third's photo."""
    page = visit.page
    expect(page.locator("#examples li")).to_have_count(8)
    page.goto(page.url + "health")
    for file in (shop.gallery / "item-01.png", shop.gallery / "item-00.png", shop.root / "ref-2.png"):
        remove(file)
    visit.retriever.recheck()
    page.go_back()
    expect(visit.status).to_have_text("This service needs a token.")
    expect(page.locator("#guarantee")).to_be_hidden()
    visit.sign_in()
    expect(page.locator("#examples li")).to_have_count(6)
    expect(page.locator("#examples")).not_to_contain_text("Certified")
    expect(page.locator("#stale")).to_be_in_viewport()
    expect(page.locator("#stale")).to_contain_text("The gallery has changed since the audit")
    visit.try_example("query 1")
    expect(page.locator("#target")).to_have_text("The target, item-01.png, is not among them.")
    expect(page.locator("#notes").filter(has_text="stale")).to_be_in_viewport()


def test_on_a_phone_the_results_and_the_errors_are_on_the_screen(visit):
    visit.try_example("query 9")
    expect(visit.results.first).to_be_in_viewport(ratio=0.9)
    visit.server.close()
    visit.page.get_by_role("button", name="query 8").click()
    expect(visit.status).to_contain_text("cannot be reached")
    expect(visit.status).to_be_in_viewport()


def test_a_photo_that_changes_on_disk_is_searched_as_it_was_chosen(visit, shop, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(chosen := (shop.root / "ref-1.png").read_bytes())
    visit.page.get_by_label("Photo").set_input_files(photo)
    visit.search()
    photo.write_bytes(b"edited")
    visit.search()
    assert [each[0] for each in visit.asked] == [chosen, chosen]


def test_a_server_that_is_open_to_anyone_shows_none_of_the_audits_photos(world):
    with serving(retriever := served_by(audited(world)), on_loopback=False) as client:
        assert (client.get("/examples").json(), client.get("/example?id=q0").status_code) == ([], 404)
        assert {client.get(path).headers["Cache-Control"] for path in ("/guarantee", "/examples")} == {"no-store"}
    (world.root / "ref-0.png").write_bytes((world.root / "ref-9.png").read_bytes())
    assert sorted(retriever.audited_queries()) == ["q1", "q2", "q3"]
