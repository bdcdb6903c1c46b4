"""The table of loaders, and what loading settles for every kind of model."""

import os
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
import torch

import cig_audit
from cig_audit.settings.reading import anchored
from cig_core import registry
from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.models import kernels
from cig_core.models.encoders import load_encoder
from cig_core.retriever import BoundQuery
from cig_core.spec import ModelSpec
from tests.support.serving import audited, served_by
from tests.support.world import TOYS, radii

NEW_LOADER = """
import torch
from cig_core.data.preprocessing import Preprocessing
from cig_core.models.encoders import Encoder

def load(spec):
    return Encoder(spec, torch.nn.Flatten(), Preprocessing(int(spec.name)), [0.5], [2.0])
"""


def test_a_new_loader_is_one_file_and_one_line(tmp_path, monkeypatch):
    (tmp_path / "raw_pixels.py").write_text(NEW_LOADER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "LOADERS", [*registry.LOADERS, registry.Loader("encoder", "raw", "raw_pixels:load")])
    model = load_model(ModelSpec(model="raw:4"))
    assert torch.equal(model.embed_gallery(torch.ones(1, 3, 4, 4)), torch.full((1, 48), 0.25))
    assert anchored(ModelSpec, {"model": "raw:raw_pixels.py"}, tmp_path) == {"model": f"raw:{tmp_path}/raw_pixels.py"}


@pytest.mark.parametrize(
    "options",
    [
        {"retriever": f"{TOYS}:linear", "image_mean": [0.5]},
        {"model": "demo", "pooling": "mean"},
        {"model": "demo", "onnx_output": "embedding"},
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(options):
    with pytest.raises(InputError, match=f"--{list(options)[1].replace('_', '-')}"):
        load_model(ModelSpec(**options))


def test_float32_is_not_tf32_whatever_the_environment_asks():
    code = (
        "import torch, cig_core.loading; print(torch.backends.cuda.matmul.allow_tf32);"
        "cig_core.loading.choose_device('auto'); print(torch.backends.cuda.matmul.allow_tf32)"
    )
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"True", b"False"]


def test_products_that_are_rounded_all_the_same_are_recorded():
    assert kernels.arithmetic_details(torch.device("cpu")) == {}
    with torch.autocast("cpu"):
        assert kernels.arithmetic_details(torch.device("cpu"))["TF32"].startswith("on")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Makes the hub's client get one answer to every request, without a network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def answering(status, code):
        def answer(request):
            if status is None:
                raise huggingface_hub.errors.OfflineModeIsEnabled("offline mode is enabled")
            return httpx2.Response(status, headers={"X-Error-Code": code})

        client = httpx2.Client(transport=httpx2.MockTransport(answer))
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)

    return answering


@pytest.mark.parametrize("model", ["org/model", "transformers:org/model", "timm:org/model", "hf-hub:org/model", "RN50"])
@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "it is gated.*HF_TOKEN"),
        (404, "RepoNotFound", "has no such model, or it is private"),
        (None, "", "not in the cache.*offline mode"),
        (403, "", "not in the cache.*403"),
    ],
)
def test_a_model_that_the_hub_does_not_give_names_the_cause(hub, model, status, code, cause):
    hub(status, code)
    with pytest.raises(InputError, match=cause):
        load_encoder(model, None, torch.device("cpu"))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_of_torch_changes_no_result(world, mode):
    def found(out):
        inputs = {"gallery": world.gallery, "queries": world.queries, "retriever": f"{TOYS}:linear", "cache": False}
        small = {"subset": 1, "n": 200, "k": 1, "attack": "pgd", "attack_steps": 3}
        results = cig_audit.results(cig_audit.run(**inputs, **small, out=world.root / out))
        return [(row["outcome"], row["breaking_radius"]) for row in results["attacks"]], radii(results)

    expected = found("usual")
    assert all(expected)
    with mode():
        assert found("within") == expected


def test_the_callers_autocast_does_not_reach_a_served_search(world, monkeypatch):
    run, embed, rounded = audited(world, subset=1), BoundQuery.embed, []
    monkeypatch.setattr(
        BoundQuery, "embed", lambda *given: rounded.append(torch.is_autocast_enabled("cpu")) or embed(*given)
    )
    with torch.autocast("cpu"):
        served_by(run).search(world.root / "ref-0.png", "text 0")
    assert set(rounded) == {False}
