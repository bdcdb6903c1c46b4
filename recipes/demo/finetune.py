"""Gives the demo's UNet CIG's fine-tuning, with the code behind `cig-audit train`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from cig_core.models.generator import load_pipeline
from cig_core.spec import ModelSpec
from cig_core.training import TrainingPlan
from cig_core.training.generator import train_generator
from recipes.demo.data import Garments, captioned
from recipes.demo.unet import load_inverter
from recipes.loop import log


def train(data: Garments, out: Path, steps: int = 200) -> None:
    pipeline = load_pipeline(ModelSpec(generator="demo", generator_path=str(out / "generator")), [load_inverter(out)])
    with TemporaryDirectory() as scratch:
        train_generator(
            pipeline, captioned(data, noisy=False), TrainingPlan(Path(scratch), steps, 32, 2e-5, report=log)
        )
    pipeline.unet.register_to_config(_name_or_path="")  # or the file would record this machine's folders
    pipeline.unet.half().save_pretrained(out / "generator" / "unet")
