"""The server, over real HTTP."""

import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.support.picture_files import jpeg_of_many_scans
from tests.support.served_toys import wait_until
from tests.support.serving import SERVED_TOYS, audited, png, post, served_by, serving
from tests.support.world import ROOT, World

GREY = png(np.full((8, 8, 3), 128))


@pytest.fixture(scope="module")
def shared_world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    audited(world, f"{SERVED_TOYS}:Scripted")
    return world


@pytest.fixture(scope="module")
def retriever(shared_world):
    return served_by(shared_world.root / "run")


@pytest.fixture(scope="module")
def client(retriever):
    with serving(retriever, max_bytes=2_000_000, max_pixels=500_000, max_text=200) as client:
        yield client


def test_it_answers_and_describes_itself(client, shared_world):
    results = post(client, shared_world.root / "ref-2.png", text="größer 大").json()["results"]
    assert (len(results), results[0]["id"]) == (5, "item-02.png")
    assert set(results[0]) == {"id", "votes", "kept", "guarded", "plain"}
    left = post(client, shared_world.root / "ref-2.png", exclude=["item-02", "item-03"]).json()["results"]
    assert {"item-02.png", "item-03.png"}.isdisjoint(each["id"] for each in left)
    assert client.get("/health").status_code == 200
    guarantee = client.get("/guarantee").json()
    assert [guarantee[key] for key in ("k", "sigma", "samples", "votes", "beta")] == [5, 0.25, 32, 3, 0.001]
    assert str(shared_world.root) not in str(guarantee)
    form = client.get("/openapi.json").json()["paths"]["/search"]["post"]["requestBody"]["content"]
    assert {"image", "text"} < set(form["multipart/form-data"]["schema"]["properties"])
    assert client.get("/thumbnail", params={"id": "item-02.png"}).content.startswith(b"RIFF")
    assert client.get("/thumbnail", params={"id": "../ref-0.png"}).status_code == 404


MULTIPART = {"content-type": "multipart/form-data; boundary=x"}
PART = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
FIELD = b'\r\n--x\r\nContent-Disposition: form-data; name="%s"\r\n%s\r\n%s'
EXCLUDE, END = FIELD % (b"exclude", b"", b"item-00"), b"\r\n--x--\r\n"
BAD_REQUESTS = {
    "empty file": (422, {"files": {"image": b""}}),
    "no picture": (422, {"files": {"image": b"GIF89a but not"}}),
    "cut picture": (422, {"files": {"image": GREY[:-30]}}),
    "thin picture": (422, {"files": {"image": png(np.zeros((1, 900, 3)))}}),
    "many pixels": (413, {"files": {"image": png(np.zeros((800, 800)))}}),
    "many bytes": (413, {"files": {"image": bytes(2_000_001)}}),
    "many bytes, unannounced": (413, {"content": [PART, *[bytes(100_000)] * 21], "headers": MULTIPART}),
    "long text": (413, {"files": {"image": GREY}, "data": {"text": "a" * 201}}),
    "long texts": (413, {"files": {"image": GREY}, "data": {"text": ["a" * 150] * 2}}),
    "no image": (422, {"files": {"text": (None, "a")}}),
    "image as text": (422, {"files": {"image": (None, "a")}}),
    "two files": (400, {"files": [("image", GREY), ("image", GREY)]}),
    "misspelt field": (422, {"files": {"image": GREY}, "data": {"exlude": "item-00"}}),
    "unknown id": (422, {"files": {"image": GREY}, "data": {"exclude": "item-99"}}),
    "json": (415, {"json": {"image": "a"}}),
    "nothing": (415, {}),
    "no boundary": (400, {"content": b"a", "headers": {"content-type": "multipart/form-data"}}),
    "broken form": (400, {"content": b"\xff" * 99, "headers": MULTIPART}),
    "cut form": (400, {"content": PART + GREY[:20], "headers": MULTIPART}),
    "no closing boundary": (400, {"content": PART + GREY + EXCLUDE, "headers": MULTIPART}),
    "a field after the end": (400, {"content": PART + GREY + END + EXCLUDE + END, "headers": MULTIPART}),
    "a field before the start": (400, {"content": EXCLUDE[7:] + b"\r\n" + PART + GREY + END, "headers": MULTIPART}),
    "a field in the address": (422, {"files": {"image": GREY}, "params": {"exclude": "item-00"}}),
    "a text in Windows-1250": (422, {"files": {"image": GREY, "text": (None, "červená".encode("cp1250"))}}),
    "a text in UTF-16": (422, {"files": {"image": GREY, "text": (None, "red".encode("utf-16-le"))}}),
    "an unknown transfer encoding": (
        400,
        {
            "content": PART + GREY + FIELD % (b"text", b"Content-Transfer-Encoding: rot13\r\n", b"erq") + END,
            "headers": MULTIPART,
        },
    ),
    "a compressed body": (415, {"files": {"image": GREY}, "headers": {"content-encoding": "gzip"}}),
    "many fields": (400, {"files": {"image": GREY}, "data": {"exclude": ["item-00"] * 101}}),
    "many scans": (413, {"files": {"image": jpeg_of_many_scans(5000, 64)}}),
    "unknown gallery_id": (422, {"files": {"image": GREY}, "data": {"gallery_id": "item-99"}}),
    "all excluded": (422, {"files": {"image": GREY}, "data": {"exclude": [f"item-{i:02}" for i in range(12)]}}),
    "every copy NaN": (502, {"files": {"image": GREY}, "data": {"text": "all nan"}}),
    "failing retriever": (502, {"files": {"image": GREY}, "data": {"text": "outage"}}),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_is_refused_and_the_server_goes_on(client, name):
    status, request = BAD_REQUESTS[name]
    response = client.post("/search", **request)
    assert (response.status_code, "10.1.2.3" in response.json()["detail"]) == (status, False)
    assert post(client, GREY).status_code == 200


def test_a_large_upload_never_reaches_the_disk(client, monkeypatch, rng):
    monkeypatch.delattr(tempfile, "TemporaryFile")
    upload = png(rng.integers(256, size=(700, 700, 3)))
    assert (len(upload) > 2**20, post(client, upload).status_code) == (True, 200)


def test_a_token_guards_all_but_the_health_and_the_page(retriever):
    with serving(retriever, "s3cret") as client:
        for given, status in ((None, 401), (b"Bearer s3cre", 401), (b"Bearer \xe9", 401), (b"Bearer s3cret", 200)):
            client.headers = {"Authorization": given} if given else {}
            guarded = (post(client, GREY), client.get("/guarantee"), client.get("/thumbnail?id=item-00.png"))
            assert [response.status_code for response in guarded] == [status] * 3
            assert [client.get(path).status_code for path in ("/health", "/")] == [200, 200]


def test_another_site_cannot_use_a_server_on_the_loopback(client, retriever):
    def statuses(client, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        search = client.post("/search", files={"image": GREY}, headers=headers)
        paths = ("/guarantee", "/thumbnail?id=item-00.png")
        return {search.status_code, *(client.get(path, headers=headers).status_code for path in paths)}

    port = client.base_url.port
    for host in ("shop.example", f"127.0.0.1.shop.example:{port}", "localhost.shop.example", "[::1"):
        assert statuses(client, host=host) == {403}
    for origin in ("http://shop.example", "null", f"http://127.0.0.1:{port + 1}", "http://[::1"):
        assert statuses(client, origin=origin) == {403}
    assert statuses(client, sec_fetch_site="cross-site") == {403}  # as for <img>, which sends no Origin
    for host in (f"localhost:{port}", f"[::1]:{port}", "127.0.0.1"):
        assert statuses(client, host=host, origin=f"http://{host}") == {200}
    with serving(retriever, "s3cret") as proxied:
        assert statuses(proxied, host="shop.example", authorization="Bearer s3cret") == {200}


def test_head_is_answered_as_get_is(client):
    for path in ("/health", "/guarantee", "/thumbnail?id=item-00.png", "/"):
        assert (client.head(path).status_code, client.head(path).content) == (200, b"")


def begin_upload(stack, client, length, body=b""):
    """A connection whose request the server has begun to read."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20))
    connection.sendall(
        b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\nExpect: 100-continue\r\n"
        b"Authorization: Bearer s3cret\r\nContent-Type: multipart/form-data; boundary=x\r\n\r\n" % length
    )
    assert connection.recv(999).startswith(b"HTTP/1.1 100")
    connection.sendall(body)
    return connection


def test_uploads_that_stall_keep_nobody_else_out(retriever):
    with serving(retriever, workers=1, max_waiting=1, max_bytes=5000) as client, ExitStack() as stack:
        for _ in range(18):
            begin_upload(stack, client, 99)
        assert post(client, GREY).status_code == 200
        large = [begin_upload(stack, client, 5000, bytes(size)) for size in (4999, 4998)]  # all the room there is
        assert post(client, GREY).status_code == 200
        assert large[0].recv(999).startswith(b"HTTP/1.1 503")


def test_a_connection_that_stalls_is_closed(retriever):
    with serving(retriever, upload_seconds=0.2) as client, ExitStack() as stack:
        address = ("127.0.0.1", client.base_url.port)
        silent, in_headers = (stack.enter_context(socket.create_connection(address, timeout=20)) for _ in range(2))
        in_headers.sendall(b"POST /search HTTP/1.1\r\nHo")
        assert begin_upload(stack, client, 99).recv(999).startswith(b"HTTP/1.1 408")
        assert (silent.recv(999), in_headers.recv(999)) == (b"", b"")


def test_a_full_queue_turns_away_the_client_that_fills_it(retriever, tmp_path):
    with serving(retriever, workers=1, max_waiting=2) as client, ThreadPoolExecutor(5) as threads:
        working = threads.submit(post, client, GREY, text=f"wait in {tmp_path}")
        wait_until((tmp_path / "entered").exists)
        flood = [threads.submit(post, client, GREY) for _ in range(3)]
        refused = next(as_completed(flood)).result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        other = threads.submit(client.post, "/search", files={"image": GREY}, headers={"X-Forwarded-For": "127.0.0.2"})
        wait_until(lambda: other.done() or sum(request.done() for request in flood) == 2)
        assert client.get("/health").status_code == 200
        (tmp_path / "released").touch()
        assert (working.result().status_code, other.result().status_code) == (200, 200)
        assert sorted(request.result().status_code for request in flood) == [200, 503, 503]


def test_a_retriever_that_hangs_gives_504_and_is_unhealthy_until_it_returns(retriever, tmp_path):
    with serving(retriever, answer_seconds=0.2) as client:
        assert post(client, GREY, text=f"wait in {tmp_path}").status_code == 504
        assert client.get("/health").status_code == 503
        (tmp_path / "released").touch()
        wait_until(lambda: client.get("/health").status_code == 200)


def test_any_failure_of_a_recheck_shows_in_the_health_and_the_rechecks_go_on(retriever, monkeypatch):
    with serving(retriever, recheck_seconds=0.01) as client:
        with monkeypatch.context() as patch:
            patch.setattr(retriever, "recheck", lambda: 1 / 0)
            wait_until(lambda: client.get("/health").status_code == 503, seconds=5)
        wait_until(lambda: client.get("/health").status_code == 200)


def test_a_search_that_fails_brings_the_next_recheck_forward(retriever, monkeypatch):
    monkeypatch.setattr(retriever, "recheck", lambda: 1 / 0)
    with serving(retriever, recheck_seconds=3600) as client:
        assert post(client, GREY, text="outage").status_code == 502
        wait_until(lambda: client.get("/health").status_code == 503, seconds=5)


def test_the_command_finishes_its_requests_on_sigterm_but_not_one_that_hangs(shared_world, tmp_path, monkeypatch):
    monkeypatch.setenv("CIG_AUDIT_TOKEN", "s3cret")
    command = [sys.executable, "-m", "cig_audit", "serve", shared_world.root / "run", "--port", "0", "--k", "1"]
    command += ["--retriever", f"{SERVED_TOYS}:Scripted"]
    command += ["--answer-seconds", "6"]
    hangs = PART + GREY + FIELD % (b"text", b"", f"wait in {shared_world.root}".encode()) + END
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server, ExitStack() as stack:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client, ThreadPoolExecutor(1) as thread:
                assert post(client, GREY).status_code == 401
                client.headers["Authorization"] = "Bearer s3cret"
                working = thread.submit(post, client, shared_world.root / "ref-1.png", text=f"wait in {tmp_path}")
                wait_until((tmp_path / "entered").exists)
                last = begin_upload(stack, client, len(hangs))
                server.send_signal(signal.SIGTERM)
                wait_until(lambda: not _accepts(client.base_url.port))
                (tmp_path / "released").touch()
                assert [each["id"] for each in working.result().json()["results"]] == ["item-01.png"]
            last.sendall(hangs)
            assert (server.wait(60), (shared_world.root / "entered").exists()) == (0, True)
        finally:
            server.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_command_says_why_it_cannot_start(cli, client, shared_world, monkeypatch):
    def error(*flags):
        ran = cli("serve", shared_world.root / "run", "--port 0", "--retriever", [f"{SERVED_TOYS}:Scripted"], *flags)
        assert ran.code == 2
        return ran.err

    assert "cannot listen" in error(f"--port {client.base_url.port}")
    assert "no results for k 4" in error("--k 4")
    assert "max-bytes = 0" in error("--max-bytes 0")
    assert "no such folder" in error("--gallery", shared_world.root / "gone")
    monkeypatch.setenv("CIG_AUDIT_TOKEN", "")
    assert "CIG_AUDIT_TOKEN is empty" in error()
