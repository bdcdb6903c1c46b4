"""Loaders, preprocessing and the fast paths, against the libraries' own code."""

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from cig_core.data.preprocessing import Preprocessing, to_tensor
from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.models.encoders import load_encoder
from cig_core.retriever import Request
from cig_core.spec import ModelSpec
from tests.support import tiny

CPU = torch.device("cpu")
STANDARD = [torch.tensor(each).view(3, 1, 1) for each in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)]


def stock(model, images):
    return model.encode_image((images - STANDARD[0]) / STANDARD[1])


def photo(rng, width=301, height=230):
    return Image.fromarray(rng.integers(256, size=(23, 30, 3), dtype=np.uint8)).resize((width, height))


def published(name, **options):
    try:
        return load_encoder(name, None, CPU, **options)
    except InputError as error:
        if not any(word in str(error).lower() for word in ("download", "hub", "connect")):
            raise
        pytest.skip(f"the hub refused {name}")


@pytest.mark.parametrize("mode", ["shortest", "squash", "longest"])
@pytest.mark.parametrize("size", [(301, 230), (47, 200), (20, 21)])
def test_preprocessing_equals_open_clips(mode, size, rng):
    theirs = open_clip.image_transform(32, is_train=False, mean=(0, 0, 0), std=(1, 1, 1), resize_mode=mode)
    image = photo(rng, *size)
    assert torch.equal(Preprocessing(32, mode)(image), theirs(image))


@pytest.mark.parametrize("size", [(40, 47), (51, 40), (41, 47), (40, 40), (36, 36)])
@pytest.mark.parametrize("mode", ["shortest", "squash"])
def test_the_view_is_what_transformers_crop_shows_where_nothing_is_resampled(mode, size, rng):
    preprocessing = Preprocessing(32, mode, crop_share=0.8, crop_rounds_down=True, resampler="torchvision")
    image = Image.fromarray(rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8))
    unscaled = (min(size) if mode == "shortest" else max(size)) == min(size) == 40
    assert preprocessing.only_crops(*size) == unscaled
    assert torch.equal(preprocessing(image), to_tensor(image.crop(preprocessing.view(*size)))) == unscaled


def test_targetpad_pads_long_images_only():
    pixels = Preprocessing(80, pad_ratio=1.25)(Image.new("RGB", (100, 40), "white"))  # to 100×80
    assert pixels[0, :, 40].tolist() == [0] * 20 + [1] * 40 + [0] * 20
    assert Preprocessing(80, pad_ratio=1.25)(Image.new("RGB", (100, 90), "white")).min() == 1


@pytest.mark.parametrize("vision", [{}, {"quick_gelu": True}, {"layers": (1, 1, 1, 1), "image_size": 32}])
def test_an_embedding_and_its_gradient_are_open_clips(tmp_path, vision):
    model = tiny.clip(tmp_path / "clip", **vision)
    encoder = load_encoder(str(tmp_path / "clip"), None, CPU)
    images = torch.rand(5, 3, *[vision.get("image_size", 16)] * 2, requires_grad=True)
    ours, theirs = encoder.encode_image(images), stock(model, images)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), images)[0] for each in (ours, theirs)))


def test_a_text_tower_that_the_shortcut_does_not_match_keeps_open_clips_code(tmp_path):
    tiny.clip(tmp_path / "clip")
    encoder = load_encoder(str(tmp_path / "clip"), None, CPU)
    encoder.module.transformer.resblocks[0].ls_2 = torch.nn.Tanh()
    tower, dog = encoder.text_tower(), encoder.module.token_embedding(open_clip.tokenize("dog")[:, 1])
    assert not tower.has_shortcut
    expected = encoder.encode_text(["a photo of dog that is red"])
    torch.testing.assert_close(tower.pooled(tower.prompts(["is red"]), dog), expected)


def test_bf16_is_close_but_is_another_function(tmp_path):
    model, images = tiny.clip(tmp_path / "clip"), torch.rand(4, 3, 16, 16)
    rough = load_encoder(str(tmp_path / "clip"), None, CPU, "bf16").encode_image(images)
    assert 1e-4 < (rough - stock(model, images)).norm() / rough.norm() < 3e-2


def test_openais_tag_gets_quick_gelu_on_the_real_architecture(tmp_path, monkeypatch):
    model = open_clip.create_model("ViT-B-32-quickgelu").eval().requires_grad_(False)
    save_file(model.state_dict(), checkpoint := tmp_path / "weights.safetensors")
    monkeypatch.setattr("open_clip.factory.download_pretrained", lambda *_, **__: str(checkpoint))
    images = torch.rand(1, 3, 224, 224)
    for name, weights in (("ViT-B/32", None), ("ViT-B-32-quickgelu", str(checkpoint))):
        encoder = load_encoder(name, weights, CPU)
        torch.testing.assert_close(encoder.encode_image(images), stock(model, images), atol=1e-4, rtol=1e-4)


def test_missing_weights_are_an_error(tmp_path):
    tiny.clip(tmp_path / "clip")
    (tmp_path / "clip" / "phi.pt").unlink()
    (tmp_path / "clip" / "open_clip_model.safetensors").unlink()
    with pytest.raises(InputError, match="could not be loaded"):
        load_encoder(str(tmp_path / "clip"), None, CPU)
    with pytest.raises(InputError, match='did you mean "ViT-B-32"'):
        load_encoder("ViT-B32", None, CPU)


def test_sum_and_text_only(tmp_path):
    model, images = tiny.clip(tmp_path / "clip"), torch.rand(2, 3, 16, 16)
    options = {"model": str(tmp_path / "clip"), "text_weight": 2, "device": "cpu"}
    request = Request(("is red",), images[0])
    added, alone = (load_model(ModelSpec(composer=name, **options)).bind(request) for name in ("sum", "text"))
    text = model.encode_text(open_clip.tokenize("is red"), normalize=True)
    expected = torch.nn.functional.normalize(stock(model, images)) + 2 * text
    torch.testing.assert_close(added.vectors(images), expected)
    assert alone.h is None
    torch.testing.assert_close(alone.vectors(images), text.expand(2, -1))


def test_published_dinov2(rng):
    encoder, image = published("facebook/dinov2-small"), photo(rng)
    inputs = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")(image, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**inputs).pooler_output
    torch.testing.assert_close(encoder.encode_image(encoder.preprocessing(image)[None]), expected, atol=1e-3, rtol=0)


def test_published_timm_resnet(rng):
    encoder, image = published("timm/resnet18.a1_in1k"), photo(rng)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    expected = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    torch.testing.assert_close(encoder.encode_image(encoder.preprocessing(image)[None]), expected, atol=1e-4, rtol=1e-4)


def test_the_published_default_tells_red_from_blue():
    encoder = published("ViT-B-32")
    images = torch.stack([encoder.preprocessing(Image.new("RGB", (64, 64), name)) for name in ("red", "blue")])
    texts = torch.nn.functional.normalize(encoder.encode_text(["the colour red", "the colour blue"]))
    assert (encoder.encode_image(images) @ texts.T).argmax(1).tolist() == [0, 1]
