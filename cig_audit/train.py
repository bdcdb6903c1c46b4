"""The settings and the driver of `cig-audit train`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from cig_audit.progress import Progress, say
from cig_core.data.pictures import WHITE, checked_background
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.options import option
from cig_core.spec import ModelSpec

_RATES = {"generator": 1e-6, "inversion": 2e-3}  # the first is the paper's


class TrainSettings(ModelSpec):
    data: Path = option(
        ...,
        "A table with the columns image and caption, or a folder with x.txt beside x.jpg. Inversion needs one side.",
        heading="Training",
    )
    background: Annotated[str, AfterValidator(checked_background)] = option(
        WHITE, "What transparent pictures are put on: a colour, or none to drop the alpha channel."
    )
    out: Path = option(..., "The folder for the result. The same command resumes it.")
    part: Literal["generator", "inversion"] = option("generator", "CIG's UNet, or an inversion network.")
    steps: int = option(10_000, "Optimiser steps in all.", ge=1)
    batch_size: int = option(16, "Examples a step, in each process.", ge=1)
    learning_rate: float | None = option(None, "Default: 1e-6 for the generator, 2e-3 for inversion.", gt=0)
    save_every: int = option(500, "Steps between checkpoints, and rows of the log.", ge=1)
    seed: int = option(0, "Seeds the batches and the noise.", ge=0)


_OF_RETRIEVING = "composer text_weight retriever service pixels pooling onnx_output inversion base generator_steps "
_OF_RETRIEVING += "guidance generator_gradient fusion fusion_weight pseudo_targets instruction captioner rewriter"
TRAIN_KEYS = TrainSettings.model_fields.keys() - set(_OF_RETRIEVING.split())


def train(settings: TrainSettings) -> Path:
    from accelerate import PartialState

    from cig_core.batches import Batches
    from cig_core.data.preprocessing import Preprocessing
    from cig_core.loading import Parts, choose_device
    from cig_core.training import TrainingPlan
    from cig_core.training.generator import train_generator
    from cig_core.training.inversion import train_inversion
    from cig_core.training.pairs import Pairs

    pairs = Pairs(settings.data, settings.background)
    of_generator = settings.part == "generator"
    if of_generator and not (pairs.pictures and pairs.captions):
        raise InputError(
            f"{settings.data} holds {pairs.in_words()}, and the generator needs both: the columns image and caption, "
            "or x.txt beside each x.jpg. Only --part inversion learns from one side"
        )
    if settings.device == "auto":  # under `accelerate launch`, each process has a GPU of its own
        device = PartialState(cpu=choose_device("auto").type == "cpu").device
        settings = settings.model_copy(update={"device": str(device)})
    parts = Parts(settings)
    inputs = digest(settings.part, pairs.digest(), (parts.pipeline if of_generator else parts.encoder).digest())
    say(f"Learning from {pairs.in_words()}.")
    if not of_generator:
        with Progress("Embedding", len(pairs), "examples") as progress:
            size = Batches.size_for(parts.encoder.preprocessing.size, parts.device)
            examples = pairs.embedded(parts.encoder, Batches(size, progress=progress.advance))
    with Progress("Training", settings.steps, "steps") as progress:

        def report(step: int, loss: float) -> None:
            progress.skip_to(step - 1)
            progress.advance(remark=f"loss {loss:.4f}")

        plan = TrainingPlan(
            out=settings.out,
            steps=settings.steps,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate or _RATES[settings.part],
            seed=settings.seed,
            save_every=settings.save_every,
            inputs=inputs,
            report=report,
            report_row=lambda row: say(", ".join(f"{name} {round(value, 3)}" for name, value in row.items())),
        )
        if of_generator:
            return train_generator(parts.pipeline, pairs.drawer(Preprocessing(parts.pipeline.size)), plan)
        return train_inversion(parts.encoder.text_tower(), examples, plan)
