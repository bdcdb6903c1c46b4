"""Our conditioning and denoising loop against diffusers' pipelines, and CIG on top of them."""

import json
import shutil

import diffusers
import numpy as np
import open_clip
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from certify.noise import Stream
from cig_core.errors import InputError
from cig_core.loading import Parts, load_model
from cig_core.retriever import Request, fixed_generators
from cig_core.spec import ModelSpec
from tests.support import tiny
from tests.support.world import TOYS

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
REQUEST = Request(("is red",), IMAGES[0])


def sd(folder, scheduler=None, pad="<|endoftext|>", length=77):
    tower = tiny.clip(folder / "l", quick_gelu=True)
    parts = tiny.diffusion(folder, 16, scheduler or diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1))
    text = {
        "text_encoder": tiny.as_transformers(tower, True, transformers.CLIPTextModel),
        "tokenizer": tiny.clip_tokenizer(pad, length),
    }
    unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return ["l"], diffusers.StableDiffusionPipeline(**parts, **text, **unused)


def sdxl(folder, scheduler, **options):
    first, second = tiny.clip(folder / "l", quick_gelu=True), tiny.clip(folder / "g", width=24, dimension=10)
    return ["l", "g"], diffusers.StableDiffusionXLPipeline(
        text_encoder=tiny.as_transformers(first, True, transformers.CLIPTextModel),
        text_encoder_2=tiny.as_transformers(second, False, transformers.CLIPTextModelWithProjection),
        tokenizer=(tokenizer := tiny.clip_tokenizer("!")),  # id 0
        tokenizer_2=tokenizer,
        add_watermarker=False,
        **options,
        **tiny.diffusion(folder, 40, scheduler, pooled=10),
    )


def save_text_side(pipeline, folder):
    """The scheduler stays as it was saved, before the pipeline overruled it."""
    pipeline.save_config(folder)
    for name in ("text_encoder", "text_encoder_2"):
        if name in pipeline.components:
            pipeline.components[name].save_pretrained(folder / name)
    if pipeline.tokenizer.pad_token == "!":
        pipeline.tokenizer.save_pretrained(folder / "tokenizer")


def spec(folder, towers=("l",), **options):
    fields = {
        "model": str(folder / "l"),
        "inversion_weights": folder / "l" / "phi.pt",
        "composer": "cig",
        "generator": "sd15",
    }
    fields |= {
        "prompt_model": [str(folder / t) for t in towers],
        "prompt_inversion": [folder / t / "phi.pt" for t in towers],
    }
    return ModelSpec(**fields | {"generator_path": str(folder), "generator_steps": 2} | options)


@pytest.mark.parametrize(
    ("name", "steps", "guidance", "make"),
    [
        ("sd15", 4, 7.5, sd),
        ("sd15", 2, 7.5, lambda folder: sd(folder, diffusers.DDIMScheduler(clip_sample=True, steps_offset=0), "!", 12)),
        ("sdxl", 2, 5.0, lambda folder: sdxl(folder, diffusers.DDIMScheduler(), force_zeros_for_empty_prompt=False)),
        ("sdxl", 3, 5.0, lambda folder: sdxl(folder, diffusers.EulerDiscreteScheduler())),
        (
            "sdxl-turbo",
            2,
            0.0,
            lambda folder: sdxl(folder, diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The configuration file of this scheduler")
def test_conditioning_and_pictures_equal_diffusers_own(tmp_path, name, steps, guidance, make):
    towers, theirs = make(tmp_path)
    save_text_side(theirs, tmp_path)
    ours = Parts(spec(tmp_path, towers, generator=name, generator_steps=steps)).pipeline
    for inverter in ours.inverters:
        dog = inverter.encoder.module.token_embedding(open_clip.tokenize("dog")[:, 1])
        inverter.words = lambda images, _, dog=dog: dog.expand(len(images), -1)
    prompts, condition = ["a photo of dog that is red"] * 2, ours.condition(IMAGES, ["is red"])
    encoded = theirs.encode_prompt(
        prompt=prompts, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    torch.testing.assert_close(condition.sequence, encoded[0])
    if name != "sd15":
        torch.testing.assert_close(condition.pooled, encoded[2])

    def generators():
        return [torch.Generator().manual_seed(seed) for seed in (1, 2)]

    theirs.set_progress_bar_config(disable=True)
    expected = theirs(
        prompts, num_inference_steps=steps, guidance_scale=guidance, generator=generators(), output_type="pt"
    )
    torch.testing.assert_close(ours.denoise(condition, generators()), expected.images, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tiny.clip((folder := tmp_path_factory.mktemp("sd")) / "l")
    tiny.diffusion(folder, 16, diffusers.DDIMScheduler())
    return folder


def test_a_generator_with_a_text_encoder_of_its_own_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tuned = tiny.as_transformers(Parts(spec(tmp_path)).encoder.module, False, transformers.CLIPTextModel)
    tuned.half().save_pretrained(tmp_path / "text_encoder")
    assert Parts(spec(tmp_path)).pipeline.steps == 2  # the same tower, rounded
    tuned.encoder.layers[0].mlp.fc1.weight.data *= 1.5
    tuned.save_pretrained(tmp_path / "text_encoder")
    with pytest.raises(InputError, match="its own text_encoder/"):
        Parts(spec(tmp_path)).model()


@pytest.mark.parametrize(
    ("part", "changes", "named"),
    [
        ("unet", {"time_cond_proj_dim": 8}, "LCM"),
        ("unet", {"in_channels": 9}, "a mask or a picture"),
        ("unet", {"num_class_embeds": 3}, "a class"),
        ("unet", {"sample_size": [8, 4]}, "sample_size"),
        ("vae", {"latents_mean": [1] * 4, "latents_std": [2] * 4}, "latents_mean"),
    ],
)
def test_generators_that_diffusers_runs_otherwise_are_refused(folder, tmp_path, part, changes, named):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / part / "config.json").read_text()) | changes
    getattr(diffusers, config["_class_name"]).from_config(config).save_pretrained(tmp_path / part)
    with pytest.raises(InputError, match=named):
        Parts(spec(tmp_path)).model()


@pytest.mark.parametrize("composer", ["cig", "cig-frozen"])
@pytest.mark.parametrize("fusion", ["text", "token", "image"])
def test_the_three_fusions(folder, fusion, composer):
    model = load_model(spec(folder, fusion=fusion, fusion_weight=0.3, composer=composer))
    bound, base, x = model.bind(REQUEST), model.inner, IMAGES[:1]
    pseudo, composed = bound.pseudo_target[None], base.bind(REQUEST).vectors
    if fusion == "token":
        expected = base.compose(
            base.prompts(REQUEST.texts), (base.inverter.words(x) + 0.3 * base.inverter.words(pseudo)) / 1.3
        )
    else:
        expected = composed(x) + 0.3 * (composed(pseudo) if fusion == "text" else normalize(base.embed_gallery(pseudo)))
    torch.testing.assert_close(normalize(bound.vectors(x)), normalize(expected))
    assert bound.conditional == (composer == "cig-frozen")


def test_each_noisy_sample_gets_its_own_latent_and_the_plain_retriever_a_fixed_one(folder):
    bound, twice = load_model(spec(folder)).bind(REQUEST), IMAGES[[0, 0]]
    random = bound.embed(twice, Stream.of("test").generators(range(2)))
    assert (random[0] - random[1]).norm() > 1e-4
    torch.testing.assert_close(bound.embed(twice[:1], Stream.of("test").generators(range(1, 2)))[0], random[1])
    torch.testing.assert_close(*bound.embed(twice, fixed_generators(2)))


@pytest.mark.parametrize("mode", ["full", "none"])
def test_gradients_reach_through_the_generator_or_say_that_they_do_not(folder, mode):
    """With λ this large, nearly all of the slope comes through the pseudo-target."""
    bound = load_model(spec(folder, generator_gradient=mode, fusion="image", fusion_weight=1e6)).bind(REQUEST)
    x = IMAGES[:1].clone().requires_grad_()
    gradient = torch.autograd.grad(bound.vectors(x)[0, 0], x)[0]
    step = 0.02 * gradient / gradient.norm()
    with torch.no_grad():
        measured = (bound.vectors(x + step) - bound.vectors(x - step))[0, 0] / 0.04
    assert np.isclose(float(measured), float(gradient.norm()), rtol=0.1) == (mode == "full")
    assert ("constant" in bound.approximation) == (mode == "none")


def test_it_wraps_a_users_retriever_of_another_size(folder):
    model = load_model(spec(folder, retriever=f"{TOYS}:with_text", fusion_weight=0))
    request = Request(("is red",), torch.rand(3, 8, 8))
    expected = normalize(model.inner.bind(request).vectors(request.reference[None]))
    torch.testing.assert_close(model.bind(request).vectors(request.reference[None]), expected)
    with pytest.raises(InputError, match="needs the inversion composer"):
        load_model(spec(folder, retriever=f"{TOYS}:with_text", fusion="token"))


def test_a_fine_tuned_unet_replaces_the_pipelines(folder, tmp_path):
    unet = tiny.diffusion(tmp_path / "tuned", 16, diffusers.DDIMScheduler())["unet"]
    for place in (tmp_path / "tuned", tmp_path / "tuned" / "unet"):
        assert torch.equal(Parts(spec(folder, unet=place)).pipeline.unet.conv_in.weight, unet.conv_in.weight)
    tiny.diffusion(tmp_path / "wide", 32, diffusers.DDIMScheduler())
    with pytest.raises(InputError, match="width 32, but the text towers give 16"):
        load_model(spec(folder, unet=tmp_path / "wide"))


@pytest.mark.parametrize(
    ("name", "make"),
    [("sd15", sd), ("sdxl-turbo", lambda folder: sdxl(folder, diffusers.EulerAncestralDiscreteScheduler()))],
)
def test_a_gpu_gives_the_cpus_vectors(tmp_path, gpu, name, make):
    towers, _ = make(tmp_path)

    def vectors_on(device):
        model = load_model(spec(tmp_path, towers, generator=name, device=device))
        images = IMAGES.to(model.device)
        return model.bind(Request(REQUEST.texts, images[0])).vectors(images)

    here, there = vectors_on("cpu"), vectors_on("cuda")
    assert there.is_cuda
    torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=0)
