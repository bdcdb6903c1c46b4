"""Trains the demo's inversion network, with the code behind `cig-audit train --part inversion`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from cig_core.models.encoders import load_encoder
from cig_core.training import TrainingPlan
from cig_core.training.inversion import Examples, train_inversion
from recipes.demo.data import Garments, captioned
from recipes.loop import log


def train(data: Garments, out: Path, steps: int = 1200) -> None:
    encoder = load_encoder(str(out / "clip"), None, torch.device("cpu"))
    draw = captioned(data, noisy=True)
    batches = [draw(data.rng, 512) for _ in range(64)]
    features = torch.cat([encoder.encode_image(batch.images) for batch in batches])
    examples = Examples(features, [caption for batch in batches for caption in batch.captions])
    with TemporaryDirectory() as scratch:
        path = train_inversion(encoder.text_tower(), examples, TrainingPlan(Path(scratch), steps, 96, 2e-3, report=log))
        save_file({name: value.half() for name, value in load_file(path).items()}, out / path.name)
