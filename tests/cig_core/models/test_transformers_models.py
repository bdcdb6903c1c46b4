"""transformers' models, with one tower or two, against the library's own processors and models."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from cig_core.data.preprocessing import Preprocessing
from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.loading import load_model
from cig_core.models import kernels
from cig_core.models.encoders import load_encoder
from cig_core.retriever import Request
from cig_core.spec import ModelSpec
from tests.support import tiny
from tests.support.world import results

CPU = torch.device("cpu")
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = LAYERS | {"image_size": 16, "patch_size": 4}
TEXT = LAYERS | {"vocab_size": 13, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 12}
SQUARE = {"height": 16, "width": 16}
PICTURE = Image.fromarray(np.random.default_rng(1).integers(256, size=(53, 79, 3), dtype=np.uint8))


def load(folder, **options):
    return load_encoder(str(folder), None, CPU, **options)


def embedded(encoder):
    return encoder.encode_image(encoder.preprocessing(PICTURE)[None])


def pixels(processor):
    return processor(PICTURE, return_tensors="pt").pixel_values


def clip_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)


@pytest.fixture(scope="module")
def two_towers(tmp_path_factory):
    """Each kind's folder, model and image processor."""
    torch.manual_seed(0)
    siglip = transformers.SiglipModel(transformers.SiglipConfig(text_config=TEXT, vision_config=VISION))
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8))
    made = {}
    for name, model, processor in [
        ("siglip", siglip, transformers.SiglipImageProcessor(size=SQUARE)),
        ("clip", clip, clip_processor()),
    ]:
        folder = tmp_path_factory.mktemp(name)
        made[name] = (folder, tiny.saved(folder, model, processor, tiny.word_tokenizer()), processor)
    return made


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_whole_two_tower_folder_is_the_sum_of_the_librarys_embeddings(two_towers, kind):
    folder, theirs, processor = two_towers[kind]
    words = torch.tensor([[10, 8, 12] + [0] * 9])  # "is red", padded to the model's length
    output = theirs(input_ids=words, pixel_values=pixels(processor))
    model = load_model(ModelSpec(model=str(folder), text_weight=2))
    image = model.preprocess(PICTURE)
    bound = model.bind(Request(("Is RED" if kind == "siglip" else "is red",), image))
    torch.testing.assert_close(bound.vectors(image[None]), output.image_embeds + 2 * output.text_embeds)
    assert not bound.notice
    assert "was cut" in model.bind(Request(("red " * 12,), image)).notice


@pytest.mark.parametrize("size", [16, 24])
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_an_embedding_and_its_gradient_are_the_librarys_at_any_size(two_towers, kind, size):
    folder, theirs, _ = two_towers[kind]
    encoder, images = load(folder, size=size), torch.rand(60, 3, size, size, requires_grad=True)
    expected = theirs.get_image_features((images - encoder.mean) / encoder.std, interpolate_pos_encoding=True)
    torch.testing.assert_close(encoder.encode_image(images.detach()), expected.pooler_output)
    slopes = torch.randn_like(expected.pooler_output)
    gradients = [torch.autograd.grad(f, images, slopes) for f in (encoder.encode_image(images), expected.pooler_output)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_real_words_vector_in_a_prompt_gives_the_librarys_embedding_of_the_sentence(two_towers, kind):
    folder, model, _ = two_towers[kind]
    tokenizer, tower = tiny.word_tokenizer(), load(folder).text_tower()
    sofa = model.text_model.embeddings.token_embedding(torch.tensor(2 * [tokenizer.convert_tokens_to_ids("sofa")]))
    sentences = ["a photo of sofa that is blue", "a photo of sofa"]
    tokens = tokenizer(sentences, padding="max_length", max_length=TEXT["max_position_embeddings"], return_tensors="pt")
    expected = model.get_text_features(**tokens).pooler_output
    torch.testing.assert_close(tower.pooled(tower.prompts(["is blue", " "]), sofa), expected)
    torch.testing.assert_close(tower.pooled(tower.prompts(["is blue"]), sofa), expected[[0, 0]])


def test_bf16_is_close_and_keeps_the_digest(two_towers):
    exact, rough = (load(two_towers["siglip"][0], precision=precision) for precision in ("float32", "bf16"))
    assert 1e-4 < (embedded(rough) - embedded(exact)).norm() / embedded(exact).norm() < 3e-2
    assert rough.digest() == exact.digest()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(256,), (2, 5, 256)])
def test_any_models_large_products_and_their_gradient_can_run_on_onednn(shape):
    layer, x = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(shape, requires_grad=True)
    with kernels.OneDnnProducts():
        ours = layer(x)
    assert "MkldnnLinear" in ours.grad_fn.next_functions[0][0].next_functions[0][0].name()
    torch.testing.assert_close(ours, layer(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, layer(x))))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_siglip_is_cigs_base_and_the_results_say_what_was_used(two_towers, cli, tmp_path, gpu, device):
    data = ["--gallery", FILES / "gallery", "--queries", FILES / "queries.csv", "--out", tmp_path]
    composer = "--composer cig --base sum --generator demo --generator-steps 1"
    flags = f"--n 10 --batch-size 4 --serve-samples 2 --subset 1 --attack none --device {device}"
    ran = cli("run --model", two_towers["siglip"][0], composer, flags, data)
    assert ran.code == 0, ran.err
    details = results(tmp_path)["provenance"]["model_details"]
    assert (details["resize"], details["mean"]) == ("squash to 16 × 16", "0.5, 0.5, 0.5")
    assert details["text"] == "lower case, padded to 12 tokens"
    assert details["text"] in (tmp_path / "report.html").read_text()


def test_two_towers_without_a_tokenizer_ignore_the_text_only_when_told_to(two_towers, tmp_path):
    _, model, processor = two_towers["clip"]
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"no tokenizer.*--composer image"):
        load_model(ModelSpec(model=str(tmp_path)))
    assert not load_model(ModelSpec(model=str(tmp_path), composer="image")).uses_text


@pytest.mark.parametrize("subfolder", ["0_CLIPModel", ""])
def test_a_sentence_transformers_folder(two_towers, tmp_path, subfolder):
    folder, *_ = two_towers["clip"]
    shutil.copytree(folder, tmp_path / subfolder, dirs_exist_ok=True)
    modules = [{"path": subfolder, "type": "sentence_transformers.models.CLIPModel"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert torch.equal(load(tmp_path).encode_text(["is red"]), load(folder).encode_text(["is red"]))
    modules.append({"path": "1_Dense", "type": "sentence_transformers.models.Dense"})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="through Dense"):
        load(tmp_path)
    (tmp_path / "config_sentence_transformers.json").write_text('{"default_prompt_name": "query"}')
    with pytest.raises(InputError, match="sets default_prompt_name"):
        load(tmp_path)


def test_a_vision_tower_keeps_its_projection(tmp_path):
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VISION, projection_dim=8))
    tiny.saved(tmp_path, model, clip_processor())
    torch.testing.assert_close(embedded(load(tmp_path)), model(pixels(clip_processor())).image_embeds)


@pytest.fixture
def vit(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(**VISION))
    return tiny.saved(tmp_path, model, transformers.ViTImageProcessor(size=SQUARE))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: weights.pop("layernorm.bias"), "no weights for layernorm.bias"),
        (lambda weights: weights.update({"projection.weight": torch.ones(2)}), "holds projection.weight"),
    ],
)
def test_missing_or_unused_weights_are_refused(tmp_path, vit, change, named):
    weights = load_file(tmp_path / "model.safetensors")
    change(weights)
    save_file({key: value.clone() for key, value in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=named):
        load(tmp_path)


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path, vit):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="PEFT adapter"):
        load(tmp_path)


def test_dinov3_gives_its_pooled_output_and_leaves_its_registers_out_of_a_mean(tmp_path):
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VISION, num_register_tokens=2))
    tiny.saved(tmp_path, model, processor := transformers.DINOv3ViTImageProcessor(size=SQUARE))
    output = model(pixels(processor))
    torch.testing.assert_close(embedded(load(tmp_path)), output.pooler_output)
    torch.testing.assert_close(embedded(load(tmp_path, pooling="mean")), output.last_hidden_state[:, 3:].mean(1))


def test_a_vit_gives_its_class_token_unless_another_pooling_is_chosen(tmp_path, vit):
    output = vit(pixels(transformers.ViTImageProcessor(size=SQUARE)))
    tokens = output.last_hidden_state
    expected = {None: tokens[:, 0], "pooler": output.pooler_output, "mean": tokens[:, 1:].mean(1)}
    encoders = {pooling: load(tmp_path, pooling=pooling) for pooling in expected}
    torch.testing.assert_close({pooling: embedded(encoder) for pooling, encoder in encoders.items()}, expected)
    assert len({encoder.digest() for encoder in encoders.values()}) == 3
    assert encoders[None].details()["pooling"] == "the class token"


def test_ijepa_gives_the_mean_of_its_patches(tmp_path):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    model = tiny.saved(tmp_path, transformers.IJepaModel(transformers.IJepaConfig(**VISION)), processor)
    torch.testing.assert_close(embedded(load(tmp_path)), model(pixels(processor)).last_hidden_state.mean(1))
    with pytest.raises(InputError, match='no pooling "cls"; it offers mean, max'):
        load(tmp_path, pooling="cls")


POOLFORMER = {"hidden_sizes": [4] * 4, "depths": [1] * 4}


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        lambda: transformers.PoolFormerForImageClassification(transformers.PoolFormerConfig(**POOLFORMER)),
    ],
)
def test_a_classifier_gives_what_its_last_layer_reads(tmp_path, make):
    processor = transformers.PoolFormerImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    model = tiny.saved(tmp_path, make(), processor)
    torch.testing.assert_close(model.classifier(embedded(load(tmp_path))), model(pixels(processor)).logits)


@pytest.fixture(scope="module")
def any_size():
    torch.manual_seed(0)
    return transformers.PoolFormerModel(transformers.PoolFormerConfig(**POOLFORMER))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}}),
        ("EfficientNetImageProcessor", {"size": SQUARE, "include_top": True}),
        ("EfficientNetImageProcessor", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNetImageProcessor", {"do_center_crop": True, "resample": 0}),
        ("ViTImageProcessor", {"size": SQUARE, "do_rescale": False}),
        ("ViTImageProcessor", {"size": SQUARE, "do_normalize": False}),
        ("BitImageProcessor", {"size": {"shortest_edge": 13}, "crop_size": SQUARE}),
        ("BitImageProcessor", {"size": {"shortest_edge": 19}, "crop_size": SQUARE}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_the_network_sees_the_processors_own_pixels(tmp_path, any_size, kind, settings):
    processor = getattr(transformers, kind)(**settings)
    for part in (any_size, processor):
        part.save_pretrained(tmp_path)
    encoder = load(tmp_path)
    seen = encoder.normalise(encoder.preprocessing(PICTURE)[None])
    torch.testing.assert_close(seen, pixels(processor), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("MobileViTImageProcessor", {}, "do_flip_channel_order"),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 16}}, "only square inputs"),
        ("ViTImageProcessor", {"do_resize": False}, "do_resize: false"),
        ("BitImageProcessor", {"do_center_crop": False}, "only square inputs"),
    ],
)
def test_preprocessing_that_we_cannot_follow_is_refused_by_name(tmp_path, any_size, kind, settings, named):
    for part in (any_size, getattr(transformers, kind)(**settings)):
        part.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=named):
        load(tmp_path)


def test_naflex_is_refused_by_name(tmp_path):
    config = transformers.Siglip2Config(text_config=TEXT, vision_config=LAYERS)
    tiny.saved(tmp_path, transformers.Siglip2Model(config), transformers.Siglip2ImageProcessor(), tiny.word_tokenizer())
    with pytest.raises(InputError, match="NaFlex"):
        load(tmp_path)


def test_a_loader_that_strays_from_the_library_is_caught(two_towers, monkeypatch):
    folder, *_ = two_towers["siglip"]
    with monkeypatch.context() as patch:
        patch.setattr(Preprocessing, "_margin", lambda self, length: 1)
        with pytest.raises(InputError, match="its pixels differ"):
            load(folder)
    unpadded = lambda self, texts: self.own(list(texts), return_tensors="pt")  # noqa: E731
    monkeypatch.setattr("cig_core.models.encoders.transformers_models.Tokenizer.__call__", unpadded)
    with pytest.raises(InputError, match="embedding of a text differs"):
        load(folder)


def test_texts_do_not_depend_on_their_batch(two_towers):
    encoder, texts = load(two_towers["clip"][0]), ["is red", "a photo of two dogs"]
    alone = torch.cat([encoder.encode_text([text]) for text in texts])
    torch.testing.assert_close(normalize(encoder.encode_text(texts)), normalize(alone))
