"""Weights given as a file, for timm and open_clip, and what a file cannot tell."""

import json
import os
from argparse import Namespace

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.models.encoders import load_encoder
from cig_core.spec import ModelSpec
from tests.support import tiny

CPU = torch.device("cpu")
PICTURE = Image.fromarray(np.random.default_rng(1).integers(256, size=(53, 79, 3), dtype=np.uint8))
SCREEN = 24 * 80


def embedded(encoder):
    return encoder.encode_image(encoder.preprocessing(PICTURE)[None])


def timm_model(name, **options):
    model = timm.create_model(name, **options).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def timm_pixels(model, **changes):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model) | changes)(PICTURE)[None]


def timm_features(model, **changes):
    return model.forward_head(model.forward_features(timm_pixels(model, **changes)), pre_logits=True)


def from_file(tmp_path, name, saved, **options):
    torch.save(saved, tmp_path / "weights.pt")
    return load_encoder(name, str(tmp_path / "weights.pt"), CPU, **options)


def prefixed(model, prefix):
    return {prefix + key: value for key, value in model.state_dict().items()}


@pytest.mark.parametrize(("prefix", "classes"), [("", 1000), ("model.", 5), ("module._orig_mod.", 0)])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_checkpoint_loads_whatever_wrapped_it(tmp_path, name, prefix, classes):
    model = timm_model(name, num_classes=classes)
    saved = {"state_dict": prefixed(model, prefix), "args": Namespace(lr=0.1), "metric": np.float64(0.5)}
    torch.testing.assert_close(embedded(from_file(tmp_path, f"timm:{name}", saved)), timm_features(model))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: {"unrelated": torch.ones(1)}, "would be left random"),
        (lambda weights: {k: v for k, v in weights.items() if k != "bn1.bias"}, "no weights for bn1.bias"),
        (lambda weights: weights | {"neck.weight": torch.ones(1)}, "holds neck.weight"),
        (lambda weights: {"epoch": 3}, "no state dict"),
    ],
)
def test_a_timm_checkpoint_that_does_not_fit_is_refused(tmp_path, change, named):
    with pytest.raises(InputError, match=named):
        from_file(tmp_path, "timm:test_resnet", change(timm_model("test_resnet").state_dict()))


def test_a_timm_vit_keeps_the_pooling_that_it_was_made_with(tmp_path):
    model = timm_model("test_vit", global_pool="avg")
    encoder = from_file(tmp_path, "timm:test_vit", model.state_dict())
    torch.testing.assert_close(embedded(encoder), timm_features(model))
    assert encoder.details()["pooling"] == "the mean of the patches"


def test_a_timm_pooling_that_the_weights_cannot_tell_is_a_flag_or_in_the_folder(tmp_path):
    model = timm_model("test_vit", global_pool="avg", fc_norm=False)
    own, chosen = (from_file(tmp_path, "timm:test_vit", model.state_dict(), pooling=each) for each in (None, "mean"))
    torch.testing.assert_close(embedded(chosen), timm_features(model))
    assert (own.details()["pooling"], own.digest() == chosen.digest()) == ("the class token", False)
    model = timm_model("test_resnet", global_pool="max")
    timm.models.save_for_hf(model, tmp_path / "folder", safe_serialization=True)
    torch.testing.assert_close(embedded(load_encoder(str(tmp_path / "folder"), None, CPU)), timm_features(model))


def test_a_timm_vit_of_another_size_is_not_resampled_in_silence(tmp_path):
    model = timm_model("test_vit", img_size=64)
    with pytest.raises(InputError, match=r"pos_embed has the shape.*--image-size"):
        from_file(tmp_path, "timm:test_vit", model.state_dict())
    encoder = from_file(tmp_path, "timm:test_vit", model.state_dict(), size=64)
    torch.testing.assert_close(embedded(encoder), timm_features(model, input_size=(3, 64, 64)))


@pytest.mark.parametrize(
    ("changes", "named"), [({"input_size": [3, 256, 128]}, r"\(3, 256, 128\)"), ({"crop_mode": "border"}, "border")]
)
def test_timm_preprocessing_that_we_cannot_follow_is_refused(tmp_path, changes, named):
    timm.models.save_for_hf(timm_model("test_resnet"), tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=named):
        load_encoder(str(tmp_path), None, CPU)


@pytest.fixture(scope="module")
def clip_folder(tmp_path_factory):
    torch.manual_seed(0)
    tiny.clip(folder := tmp_path_factory.mktemp("clip") / "clip")
    return folder


@pytest.fixture
def clip(clip_folder, monkeypatch):
    """A tiny model. Two of open_clip's names are given its architecture, and keep their published tags."""
    config = json.loads((clip_folder / "open_clip_config.json").read_text())["model_cfg"]
    for name in ("ViT-B-32", "MobileCLIP2-S0"):
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    model.load_state_dict(load_file(clip_folder / "open_clip_model.safetensors"))
    return model


def clip_features(model, **preprocessing):
    return model.encode_image(open_clip.image_transform(16, is_train=False, **preprocessing)(PICTURE)[None])


@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.", "module._orig_mod."])
def test_an_open_clip_training_checkpoint_with_numpy_numbers_loads(tmp_path, clip, prefix):
    saved = {"state_dict": prefixed(clip, prefix), "best": np.float64(0.5), "epoch": np.int64(2), "rng": np.ones(2)}
    torch.testing.assert_close(embedded(from_file(tmp_path, "ViT-B-32", saved)), clip_features(clip))


def test_a_file_gets_its_architectures_preprocessing_and_flags_overrule_it(tmp_path, clip):
    save_file(clip.state_dict(), file := tmp_path / "weights.safetensors")
    spec = {"model": "MobileCLIP2-S0", "pretrained": str(file)}
    model = load_model(ModelSpec(**spec))
    expected = clip_features(clip, mean=(0, 0, 0), std=(1, 1, 1), interpolation="bilinear")
    torch.testing.assert_close(embedded(model.encoder), expected)
    assert model.details().items() >= {"mean": "0, 0, 0", "std": "1, 1, 1", "interpolation": "bilinear"}.items()
    flags = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5], "image_resize_mode": "squash"}
    other = load_model(ModelSpec(**spec, **flags, image_interpolation="bicubic"))
    expected = clip_features(clip, mean=(0.1, 0.2, 0.3), std=(0.5,) * 3, resize_mode="squash")
    torch.testing.assert_close(other.embed_gallery(other.preprocess(PICTURE)[None]), expected)
    assert other.details()["set by hand"] == "mean, std, interpolation, resize mode"
    assert other.weights_digest() != model.weights_digest()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_archive_is_refused_with_a_conversion_that_works(tmp_path, clip, monkeypatch):
    for name in ("input_resolution", "context_length", "vocab_size"):  # as in OpenAI's archives
        vars(clip).pop(name, None)
        clip.register_buffer(name, torch.tensor(1))
    torch.jit.trace_module(clip, {"encode_image": torch.rand(1, 3, 16, 16)}, check_trace=False).save(tmp_path / "c.pt")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="TorchScript") as refusal:
        load_encoder("ViT-B-32", "c.pt", CPU)
    exec(str(refusal.value).partition("in Python: ")[2], {"torch": torch, "safetensors": __import__("safetensors")})
    encoder = load_encoder("ViT-B-32", "weights.safetensors", CPU)
    assert torch.equal(encoder.module.visual.proj, clip.visual.proj)
    assert encoder.details()["activation"] == "QuickGELU"


def test_a_checkpoint_runs_no_code(tmp_path, clip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="save the weights alone"):
        from_file(tmp_path, "ViT-B-32", {"state_dict": clip.state_dict(), "extra": MakesAFolder()})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: {f"backbone.{key}": value for key, value in weights.items()}, "would be left random"),
        (lambda weights: weights | {"adapter.weight": torch.ones(1)}, "holds adapter.weight"),
        (lambda weights: weights | {"visual.positional_embedding": torch.ones(26, 16)}, "--image-size"),
        (lambda weights: weights | {"positional_embedding": torch.ones(32, 16)}, "positional_embedding has the shape"),
    ],
)
def test_an_open_clip_checkpoint_that_does_not_fit_is_refused_within_a_screen(tmp_path, clip, change, named):
    with pytest.raises(InputError, match=named) as refusal:
        from_file(tmp_path, "ViT-B-32", change(clip.state_dict()))
    assert len(str(refusal.value)) < SCREEN
