"""The settings of `cig-audit harden`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from cig_audit.config.grouped import Grouped, options_of
from cig_audit.config.reading import combine
from cig_audit.config.settings import BatchSettings, GallerySettings, RetrieverSettings
from cig_core.options import Options, location, option
from cig_core.spec import ModelSpec

DEFAULT_MINUTES = 30.0
_PANEL = "Hardening"


class StudentSettings(Options):
    images: tuple[Path, ...] = location(
        (), _PANEL, "A folder of pictures like your users' uploads. They need no labels."
    )
    out: Path = option(..., _PANEL, "The student's folder. The same command resumes it.", may_change=True)
    student: Literal["resnet18", "tiny"] = option(
        "resnet18", _PANEL, "The network. resnet18 starts from ImageNet weights, and tiny from nothing."
    )
    student_size: int | None = option(
        None, _PANEL, "Its input's side. Default: 64 for resnet18, and 32 for tiny.", ge=8, le=512
    )
    student_precision: Literal["float32", "bf16"] | None = option(
        None, _PANEL, "It keeps this wherever it runs. Default: bf16, if this machine has it."
    )
    sigma: float | None = option(
        None, _PANEL, "The noise on the [0, 1] scale. Default: the side over 200, which suits one step.", gt=0, le=4
    )
    augmentation: float = option(
        1.0, _PANEL, "How much to vary framing, light and clutter. Lower it for uniform uploads.", ge=0, le=2
    )
    minutes: float | None = option(
        None, _PANEL, f"The time for everything, the teacher's work included. Default: {DEFAULT_MINUTES:g}.", gt=0
    )
    steps: int | None = option(
        None, _PANEL, "Train for this many steps, however long it takes. It is repeatable.", ge=1
    )
    seed: int = option(0, _PANEL, "Seeds the held-out pictures, the weights, the batches and the noise.", ge=0)

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("give --minutes or --steps, not both")
        return self


class HardenSettings(Grouped):
    hardening: StudentSettings
    retriever: RetrieverSettings
    data: GallerySettings
    machine: BatchSettings


HARDEN_KEYS = options_of(StudentSettings, ModelSpec, GallerySettings, BatchSettings).keys() - {"keep_reference"}


def harden_settings(config: Path | None, flags: Mapping[str, Any]) -> HardenSettings:
    """An audit.toml gives the retriever and the gallery. Its out, sigma and seed are the audit's alone."""
    return combine(HardenSettings, config, flags, only=HARDEN_KEYS - {"out", "sigma", "seed"})
