"""The demo retriever through HTTP and ONNX, against the audit in this process."""

import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import Image

from cig_core.data.gallery import scan
from cig_core.data.preprocessing import to_tensor
from cig_core.demo import FILES
from cig_core.factories import make
from cig_core.loading import load_model
from cig_core.retriever import unit
from cig_core.spec import ModelSpec
from tests.support.world import ROOT, final, radii, results

HTTP, TOKEN = ROOT / "examples" / "http_service.py", "tok-4f9a-secret"
DATA = ["--gallery", FILES / "gallery", "--queries", FILES / "queries.csv", *"--subset 3 --n 200 --attack none".split()]


@pytest.fixture(scope="module")
def model():
    return load_model(ModelSpec(model="demo", composer="sum", device="cpu"))


@pytest.fixture
def server(model, monkeypatch):
    gallery = scan(FILES / "gallery")
    vectors = unit(model.embed_gallery(torch.stack([model.preprocess(each.load()) for each in gallery.pictures])))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.times.append(time.monotonic())
            status = self.server.script.pop(0) if self.server.script else 200
            if status == "hang":
                return self.server.released.wait(5)
            status = status if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401
            images = torch.stack([to_tensor(Image.open(io.BytesIO(base64.b64decode(each)))) for each in body["images"]])
            embedded = unit(model.embed_gallery(images))
            answer = {"embeddings": embedded.tolist()}
            if self.path == "/search":
                scores = (embedded + unit(model.encoder.encode_text([body["text"]]))) @ vectors.T
                answer = {"ids": [[gallery.ids[row] for row in rows] for rows in scores.topk(body["k"]).indices]}
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.script, running.times, running.released = [], [], threading.Event()
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"URL": f"http://127.0.0.1:{running.server_port}", "TOKEN": TOKEN, "IMAGE_SIZE": 32, "RATE": 1000}
        for name, value in settings.items():
            monkeypatch.setenv(f"RETRIEVER_{name}", str(value))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running
        running.released.set()
        running.shutdown()


@pytest.fixture
def audited(cli, tmp_path):
    def run(out, *flags):
        ran = cli("run", DATA, "--out", tmp_path / out, *flags)
        assert ran.code == 0, ran.err
        return results(tmp_path / out)

    return run


def test_http_matches_the_audit_in_process(server, audited, tmp_path):
    server.script = [503, 429]
    image_only = audited("image", "--model demo --composer image --pixels 8bit --k 20")
    assert any(radii(image_only, method="quantile"))
    assert radii(audited("embeddings", "--k 20 --retriever", [f"{HTTP}:embeddings"])) == pytest.approx(
        radii(image_only), abs=1e-5
    )
    assert radii(audited("float", "--model demo --composer image --k 20")) != pytest.approx(radii(image_only), abs=1e-3)
    composed = audited("sum", "--model demo --pixels 8bit")
    assert any(radii(composed, method="vote"))
    assert final(audited("ranked", "--retriever", [f"{HTTP}:ranked"])) == [
        row for row in final(composed) if row["method"] in ("vote", "served")
    ]
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("script", "requests", "message"),
    [([500] * 9, 3, "HTTP 500"), ([403], 1, "HTTP 403"), ([302], 1, "HTTP 302"), (["hang"] * 9, 3, "timed out")],
)
def test_retries_are_bounded(server, script, requests, message):
    server.script, (service, _) = list(script), make(f"{HTTP}:embeddings")
    service.client.retries, service.client.timeout = 2, 0.3 if "hang" in script else 30
    with pytest.raises(ConnectionError, match=message):
        service.embed_gallery(torch.rand(1, 3, 32, 32))
    assert service.client.sent == requests


def test_the_rate_limit_and_the_cap(server):
    service, _ = make(f"{HTTP}:embeddings")
    service.client.rate, service.client.cap, start = 10, 4, time.monotonic()
    with pytest.raises(ConnectionError, match="cap of 4 requests"):
        service.embed_gallery(torch.rand(32 * 6, 3, 32, 32))
    assert len(server.times) == 4
    assert server.times[-1] - start >= 0.3


def test_credentials_in_a_retrievers_error_are_not_stored(cli, world, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)
    (plugin := world.root / "leaky.py").write_text(
        "import os\nfrom tests.support.toys import Linear\nclass Leaky(Linear):\n"
        "    def embed_query(self, images, text):\n"
        "        assert text != 'text 1', 'refused ' + os.environ['SERVICE_TOKEN']\n"
        "        return self.embed_gallery(images)\n"
    )
    ran = cli("run", world.flags(f"{plugin}:Leaky"))
    assert (ran.code, "refused [hidden]" in ran.err) == (3, True)
    assert not any(TOKEN.encode() in file.read_bytes() for file in (world.root / "run").iterdir())


@pytest.mark.filterwarnings("ignore")
def test_onnx_matches_the_audit_in_process(model, audited, tmp_path, monkeypatch):
    encoder = model.encoder

    class Tower(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.clip, self.function = encoder.module, function

        def forward(self, x):
            return self.function(x)

    image = Tower(lambda x: encoder.module.encode_image((x - encoder.mean) / encoder.std)).eval()
    torch.onnx.export(
        image, (torch.rand(2, 3, 32, 32),), tmp_path / "image.onnx", dynamic_shapes=({0: "batch"},), verbose=False
    )
    torch.onnx.export(
        Tower(encoder.module.encode_text).eval(), (encoder.tokenizer(["a"]),), tmp_path / "text.onnx", verbose=False
    )
    monkeypatch.setenv("ONNX_FOLDER", str(tmp_path))
    for name, own, theirs in (
        ("sum", "--composer sum", ["--retriever", f"{ROOT / 'examples' / 'onnx_retriever.py'}:make"]),
        ("image", "--composer image", ["--model", tmp_path / "image.onnx"]),
    ):
        expected = radii(audited(name, "--model demo --pixels 8bit --k 20", own))
        assert any(expected)
        assert radii(audited(f"{name}-onnx", "--pixels 8bit --k 20", theirs)) == pytest.approx(expected, abs=1e-4)
