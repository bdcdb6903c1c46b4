"""Trains the UNet from nothing, conditioned on CLIP's states of "a photo of <word> that <clause>".

One example of each picture is CIG's own: reconstruct it from its word and the rest of its caption. From those alone a
model would take the colour from the word, and unlike Stable Diffusion it has learnt no colour's name beforehand. So the
other examples name a colour, and come with the picture dyed in it. No text that a person wrote is used.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch
import transformers
from diffusers import AutoencoderKL, DDPMScheduler
from torch import Tensor

from cig_core.data.pictures import Picture
from cig_core.models.generator import Condition, Pipeline, tower_of
from cig_core.models.inversion import Inverter
from cig_core.training.generator import denoising_loss, latents_of
from recipes.diffusion import new_scheduler, new_unet
from recipes.loop import fit
from recipes.shoes.captions import Labels, labelled
from recipes.shoes.pictures import COLOURS, SIZE, dyed, small

_PROMPT_LENGTH = 16  # tokens. CLIP's 77 would cost more than the UNet does
_DYES = 4  # of each picture
_AT_ONCE = 16


def train(pictures: Sequence[Picture], inverter: Inverter, out: Path, steps: int) -> None:
    unet = new_unet(text_width=inverter.tower.width, heads=4, norm_groups=4)
    scheduler = new_scheduler()
    tokenizer = _tokenizer()
    vae = AutoencoderKL.from_pretrained(out / "vae")
    pipeline = Pipeline(unet, vae, scheduler, [inverter], SIZE, 4, 0, tokenizer.pad_token_id, _PROMPT_LENGTH)
    latents, condition = _examples(pipeline, pictures)
    schedule = DDPMScheduler.from_config(scheduler.config)

    def loss() -> Tensor:
        rows = torch.randint(len(latents), (32,))
        return denoising_loss(pipeline, schedule, latents[rows], condition[rows])

    fit(unet.requires_grad_(True), loss, steps, rate=2e-3, muon_rate=0.03)
    for name, part in (("unet", unet), ("scheduler", scheduler), ("tokenizer", tokenizer)):
        part.save_pretrained(out / name)


@torch.no_grad()
def _examples(pipeline: Pipeline, pictures: Sequence[Picture]) -> tuple[Tensor, Condition]:
    (inverter,) = pipeline.inverters
    encoder, tower, images = inverter.encoder, tower_of(inverter), small(pictures)
    on_white = (images[..., [0, -1], :].mean((1, 2, 3)) > 0.97).nonzero().flatten()  # or the background would be dyed
    features = torch.cat(
        [
            encoder.encode_image(torch.stack([encoder.preprocessing(pictures[row].load()) for row in rows]))
            for rows in on_white.split(_AT_ONCE)
        ]
    )
    words, latents, states = inverter.network(features), [], []
    for image, word, labels in zip(images[on_white], words, labelled(tower, features), strict=True):
        colours = random.sample(list(COLOURS), _DYES)
        clauses = [f"has {labels.detail}", *(_asking_for(colour, labels) for colour in colours)]
        prompts = tower.prompts(clauses, pad=pipeline.pad, length=_PROMPT_LENGTH)
        states.append(tower.states(prompts, word.expand(len(clauses), -1)))
        latents.append(latents_of(pipeline, torch.cat([image[None], dyed(image.expand(_DYES, -1, -1, -1), colours)])))
    sequence, pooled = torch.cat([each.last for each in states]), torch.cat([each.pooled for each in states])
    return torch.cat(latents), Condition(sequence, pooled)


def _asking_for(colour: str, labels: Labels) -> str:
    ending = random.choice(["", "", f" {labels.material}", f" with {labels.detail}"])
    return f"{random.choice(['is', 'are'])} {colour}{ending}"


def _tokenizer() -> transformers.CLIPTokenizer:
    """CLIP's. A diffusers folder says through its tokenizer how long its prompts are."""
    own = open_clip.SimpleTokenizer()
    vocabulary = {word: index for word, index in own.encoder.items() if index < own.sot_token_id}
    vocabulary |= {"<|startoftext|>": own.sot_token_id, "<|endoftext|>": own.eot_token_id}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=list(own.bpe_ranks), model_max_length=_PROMPT_LENGTH)
