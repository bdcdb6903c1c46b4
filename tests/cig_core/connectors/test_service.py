"""A [service] table, against the same retriever in this process."""

import asyncio
import gzip
import json
import os
import socket
import time
from email.utils import formatdate

import pytest
import torch
from fastapi.responses import JSONResponse, PlainTextResponse

from cig_audit import ServedRetriever
from cig_core.connectors.service import Service
from cig_core.errors import InputError, NoDirectionError, QueryError
from cig_core.factories import make
from cig_core.retriever import Request
from cig_core.service_spec import ServiceSpec
from tests.support.serving import running
from tests.support.toy_service import ToyService, service_file, status
from tests.support.toys import Linear
from tests.support.world import ROOT, World, final, radii

TOKEN, IMAGE = "tok-4f9a", torch.full((1, 3, 8, 8), 0.4)
BATCHED = ('format = "json"', 'fields = { images = "{images}", text = "{text}", k = "{k}" }')


@pytest.fixture(scope="module")
def _started(tmp_path_factory):
    toy = ToyService(World(tmp_path_factory.mktemp("world")).gallery)
    with running(toy.app) as client:
        toy.url = str(client.base_url)
        yield toy


@pytest.fixture
def toy(_started, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SHOP", TOKEN)
    _started.script, _started.seen, _started.model = [], [], Linear()
    return _started


def connect(toy, path="/form", **keys):
    spec = ServiceSpec(**{"url": toy.url + path, "image_size": 8, "rate": 1000} | keys)
    return Service(spec, torch.device("cpu"))


def run_flags(world, out):
    return [
        "--gallery",
        world.gallery,
        "--queries",
        world.queries,
        "--out",
        world.root / out,
        "--n=200",
        "--attack=none",
    ]


def test_a_service_gets_the_certificates_of_the_same_retriever_in_process(toy, cli, audit, world):
    expected = audit("--pixels 8bit")
    assert any(radii(expected, method="served"))
    for out, path in (("ranks", 'ids = "each[*][*].id"'), ("embeds", 'embedding = "vectors"')):
        toy.script = [status(503), status(429)]
        file = service_file(world.root, toy.url + "/json", *BATCHED, path, 'token-env = "SHOP"', name=f"{out}.toml")
        ran = cli("run", file, run_flags(world, out))
        assert ran.code == 0, ran.err
    assert radii(world.results("embeds")) == pytest.approx(radii(expected), abs=1e-5)
    assert final(world.results("ranks")) == [row for row in final(expected) if row["method"] in ("vote", "served")]
    assert {headers["Authorization"] for _, headers, _ in toy.seen} == {f"Bearer {TOKEN}"}
    assert not any(TOKEN.encode() in file.read_bytes() for file in world.root.rglob("*") if file.is_file())

    assert "name your own with --service" in cli("verify", world.root / "embeds").err
    assert cli("verify", world.root / "embeds", "--count 1 --service", file).code == 0

    served = ServedRetriever(world.root / "ranks", k=1, service=world.root / "ranks.toml")
    assert served.search(world.root / "ref-2.png") == ["item-02.png"]
    served.recheck()
    toy.script = [JSONResponse({"results": [{"id": "a", "votes": 3}]})]
    with pytest.raises(RuntimeError, match="has changed"):
        served.recheck()
    served.recheck()
    toy.model = Linear(seed=1)
    for action in (served.recheck, lambda: served.search(world.root / "ref-2.png")):
        with pytest.raises(RuntimeError, match="has changed"):
            action()
    (world.gallery / "item-11.png").unlink()  # with another gallery it answers otherwise, and nothing is claimed
    served.recheck()
    assert served.answer(world.root / "ref-2.png").audit == "stale"


def test_fields_are_filled_in_and_the_text_stays_text(toy):
    text = 'a "{image}" {k}\nü'
    nested = {"input": {"picture": "data:image/png;base64,{image}", "q": ["say {text}"]}, "k": "{k}", "exact": True}
    by_json = connect(toy, "/json", format="json", fields=nested, token_env="SHOP", token_header="X-Api-Key")
    by_form = connect(toy, fields={"image": "{image}", "words": "{text}", "k": "{k}", "exact": True})
    assert by_json.search(IMAGE, (text,), 3) == by_form.search(IMAGE, (text,), 3) != [[]]
    (_, headers, sent), (_, _, form) = toy.seen
    assert (sent["input"]["q"], sent["k"], sent["exact"], headers["X-Api-Key"]) == ([f"say {text}"], 3, True, TOKEN)
    assert (form["words"], form["k"], form["exact"]) == (text, "3", "true")


def test_the_url_is_filled_in_and_escaped(toy):
    service = connect(toy, "/form?text={text}&k={k}")
    service.search(IMAGE, ("a&b=c #é/{k}",), 3)
    assert toy.address == b"/form?text=a%26b%3Dc%20%23%C3%A9%2F%7Bk%7D&k=3"
    connect(toy, "/v1/{text}/s", format="json", fields={"images": "{images}"}, ids="each[*][*].id").search(
        IMAGE, ("..",), 3
    )
    assert toy.address == b"/v1/%2E%2E/s?"
    with pytest.raises(ValueError, match="is not filled in"):
        ServiceSpec(url="https://{text}.example.com/search")


def test_a_text_inside_json_inside_a_field_stays_text(toy):
    connect(toy, fields={"image": "{image}", "options": '{"q": "{text}", "k": {k}}'}).search(IMAGE, ('5" heel',), 3)
    assert json.loads(toy.seen[0][2]["options"]) == {"q": '5" heel', "k": 3}


def test_a_filter_is_no_credential(toy):
    fields = {"images": "{images}", "filter": {"must": [{"key": "brand"}]}, "page_token": ""}
    connect(toy, "/json", format="json", fields=fields, ids="each[*][*].id").search(IMAGE, ("",), 3)
    assert toy.seen[0][2]["filter"] == {"must": [{"key": "brand"}]}


@pytest.mark.parametrize(
    "path", ["points[].payload.file", "points[*].payload.file", "points[?score > `0`].payload.file | [:9]"]
)
def test_a_hit_without_an_id_is_a_rival(toy, path):
    payloads = [{}, None, {"file": None}, {"file": "target"}]
    toy.script = [JSONResponse({"points": [{"score": 1, "payload": each} for each in payloads]})]
    (ids,) = connect(toy, ids=path).search(IMAGE, ("",), 9)
    assert ids.index("target") == 3


def test_nothing_ties_the_requests_to_one_replica(toy):
    toy.script = [JSONResponse({"results": []}, headers={"Set-Cookie": "replica=1"})]
    service, ports = connect(toy), set()
    for _ in range(3):
        service.search(IMAGE, ("",), 3)
        ports.add(toy.port)
    assert ([headers.get("Cookie") for _, headers, _ in toy.seen], len(ports) > 1) == ([None] * 3, True)


def test_proxies(toy, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", "socks4://ann:hunter2@127.0.0.1")
    with pytest.raises(InputError, match=r"^(?!.*hunter2).*ALL_PROXY"):
        connect(toy)
    monkeypatch.setenv("NO_PROXY", "[::1], fd00::/8, 127.0.0.0/8")
    assert connect(toy).search(IMAGE, ("",), 1) != [[]]
    monkeypatch.delenv("NO_PROXY")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(QueryError, match="ConnectError"):  # so the proxy was asked, and not the service
            connect(toy, retries=0).search(IMAGE, ("",), 1)


async def hang():
    await asyncio.sleep(0.4)
    return status(200)


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        (status(500), 2, "HTTP 500"),
        (status(503, Retry_After="soon"), 2, "HTTP 503"),
        (hang, 2, "ReadTimeout"),
        (PlainTextResponse(f"{TOKEN} is unknown", 403), 1, r"HTTP 403; check .*: \[hidden\] is unknown"),
        (status(307, Location="/elsewhere"), 1, "HTTP 307"),
        (PlainTextResponse("<html>"), 1, "not JSON"),
        (PlainTextResponse("[" * 100_000), 1, "not JSON"),
        (PlainTextResponse(gzip.compress(bytes(2**26 + 1), 1), headers={"Content-Encoding": "gzip"}), 1, "64 MB"),
        (JSONResponse({"error": "no index"}), 1, "is not a list of ids.*no index"),
        (JSONResponse({"results": [{"id": 0.5}]}), 1, "is not a list of ids"),
    ],
)
def test_a_failure_is_an_error_after_bounded_retries(toy, answer, requests, message):
    toy.script = [answer] * 5
    service = connect(toy, retries=1, timeout=0.2 if answer is hang else 30, token_env="SHOP")
    with pytest.raises(QueryError, match=message):
        service.search(IMAGE, ("",), 3)
    assert service.client.sent == requests


@pytest.mark.parametrize("client", ["table", "example"])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(toy, monkeypatch, client, as_date):
    pauses, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) if 1 < seconds < 99 else sleep(seconds))
    toy.script = [status(429, Retry_After=formatdate(time.time() + 40, usegmt=True) if as_date else "40")]
    if client == "table":
        connect(toy).search(IMAGE, ("",), 3)
    else:
        monkeypatch.setenv("RETRIEVER_URL", toy.url)
        make(f"{ROOT / 'examples' / 'http_service.py'}:ranked")[0].ask("/json", IMAGE, "each")
    assert len(toy.seen) == 2
    assert any(30 < pause <= 40 for pause in pauses)


def test_only_our_own_servers_answer_counts_as_votes(toy):
    guard = {"kept": True, "guarded": False}
    toy.script = [JSONResponse({"results": [{"id": "a", "votes": 3} | more]}) for more in ({"price": 2}, {}, guard)]
    assert connect(toy).search(IMAGE, ("",), 3) == [["a"]]
    for _ in range(2):
        with pytest.raises(ValueError, match="already votes"):
            connect(toy).search(IMAGE, ("",), 3)


def test_the_rate_and_the_cap(toy):
    service, start = connect(toy, rate=10, max_requests=4), time.time()
    with pytest.raises(QueryError, match="has had its 4 requests"):
        service.search(IMAGE.expand(6, -1, -1, -1), ("",), 3)
    assert (len(toy.seen), toy.seen[-1][0] - start >= 0.29) == (4, True)


def test_a_run_that_meets_its_cap_is_resumed_by_the_same_command(toy, cli, world):
    (ids := world.root / "ids.txt").write_text("\n".join(file.stem for file in toy.files))
    flags = ["--ids", ids, "--queries", world.queries, "--out", world.root / "run", "--n=64", "--attack=none"]
    table = (world.root, toy.url + "/json", *BATCHED, 'ids = "each[*][*].id"')
    assert cli("run", service_file(*table), flags, "--dry-run").code == 0
    toy.seen.clear()
    assert cli("run", service_file(*table), flags[:5], world.root / "whole", flags[6:]).code == 0
    capped = service_file(*table, f"max-requests = {len(toy.seen) - 10}")
    ran = cli("run", capped, flags)
    assert (ran.code, "raise max-requests" in ran.err + ran.out) == (3, True)
    assert any(cli("run", capped, flags).code == 0 for _ in range(3))  # each spends some requests on its checks
    assert final(world.results()) == final(world.results("whole"))


def test_an_embedding_with_a_null_has_no_direction(toy):
    toy.script = [JSONResponse({"v": [1, None]}), JSONResponse({"v": [1, 2, 3]})]
    query = connect(toy, embedding="v").bind(Request(("",), IMAGE[0]))
    with pytest.raises(NoDirectionError):
        query.embed(IMAGE, ())
    with pytest.raises(QueryError, match="dimension 3, and before that 2"):
        query.embed(IMAGE, ())


@pytest.mark.parametrize(
    ("suffix", "line", "message"),
    [
        ("", "time-out = 3", 'unknown key "time-out" (did you mean "timeout"?)'),
        ("", 'ids = "results[.id"', "[service] ids: "),
        ("", 'ids = "a"\nembedding = "b"', "not both"),
        ("", 'fields = { text = "{text}" }', 'need "{image}"'),
        ("", 'fields = { image = "{image}", q = "{txt}" }', "{txt} is not one of"),
        ("", 'fields = { image = "{image}", q = "{Text}" }', "{Text} is not one of"),
        ("", 'fields = { image = "{image}", q = "{{ text }}" }', "{{ text }} is not one of"),
        ("", 'fields = { image = "{image}", "{text}" = 1 }', "{text} is not filled in"),
        ("", """ids = "hits[?tag == '{text}'].id\"""", "{text} is not filled in"),
        ("?q={query}", "", "{query} is not one of"),
        ("?q={image}", "", "{image} is not filled in"),
        ("", 'format = "json"\nfields = { image = "{image}", auth = { key = "hunter2" } }', "looks like a credential"),
        ("", 'fields = { image = "{image}", q = { a = 1 } }', "no nested fields"),
        ("", 'fields = { image = "{image}", api_key = "hunter2" }', "looks like a credential"),
        ("?key=hunter2", "", "belongs in the environment"),
        ("", 'token-env = "hunter2-abc"', "not the token itself"),
        ("", 'token-env = "NOT_SET_ANYWHERE"', "set the environment variable NOT_SET_ANYWHERE"),
        ("", "retries = -1", "[service] retries: "),
    ],
)
def test_a_wrong_table_is_named_and_sends_nothing(toy, cli, world, suffix, line, message):
    ran = cli("run", service_file(world.root, f"{toy.url}/form{suffix}", line), run_flags(world, "run"))
    assert (ran.code, message in ran.err, "hunter2" in ran.err, toy.seen) == (2, True, False, [])


def test_a_service_takes_no_other_model(toy, cli, world):
    ran = cli("run", service_file(world.root, toy.url), run_flags(world, "run"), "--model demo")
    assert (ran.code, "leave out model" in ran.err) == (2, True)
