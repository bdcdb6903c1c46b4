"""The settings that harden, scan and serve have beside a run's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from cig_audit.settings import Grouped, options_of
from cig_audit.settings.reading import of_command
from cig_audit.settings.run import BatchSettings, GallerySettings, RetrieverSettings
from cig_core.data.headers import MAX_PIXELS
from cig_core.options import Options, location, option
from cig_core.spec import ModelSpec

DEFAULT_MINUTES = 30.0  # of a voting student
MLP_STEPS, MLP_AGAINST_STEPS = 1500, 2.0
_LARGEST_MLP = 128
TOKEN_VARIABLE = "CIG_AUDIT_TOKEN"
RETRY_SOON = {"Retry-After": "1"}
DEPLOYED_SECONDS = 30.0


class StudentSettings(Options):
    images: tuple[Path, ...] = location(
        (), "A folder of pictures like your users' uploads. They need no labels.", heading="Hardening"
    )
    out: Path = option(..., "The student's folder. The same command resumes it.", may_change=True)
    student: Literal["mlp", "resnet18", "tiny"] | None = option(
        None,
        "The network. mlp trains in a minute, and its certificate needs no sampling. The others vote under noise: "
        "resnet18 starts from ImageNet weights, and tiny from nothing. Default: mlp where it can work, else resnet18.",
    )
    tuning: Path | None = location(
        None, "Queries, other than the audit's, on which to weigh the student, the text and the looks."
    )
    k: tuple[PositiveInt, ...] = option(
        (), "The weights are chosen for the top K: the largest K up to 10, or else the smallest."
    )
    against_steps: float | None = option(
        None,
        f"The change, in steps of 1/255, to train against. More costs clean recall. Default: {MLP_AGAINST_STEPS:g} for "
        "mlp, and otherwise 1.",
        gt=0,
        le=32,
    )
    student_size: int | None = option(
        None, "Its input's side. Default: 64 for resnet18, and otherwise 32.", ge=8, le=512
    )
    student_precision: Literal["float32", "bf16"] | None = option(
        None, "A voting student keeps this wherever it runs. Default: float32, which serves well anywhere."
    )
    sigma: float | None = option(
        None, "A voting student's noise on the [0, 1] scale, in place of --against-steps.", gt=0, le=4
    )
    augmentation: float | None = option(
        None,
        "How much to vary framing, light and clutter. Default: 1; for mlp, by how much the pictures vary.",
        ge=0,
        le=2,
    )
    minutes: float | None = option(
        None, f"The time for everything, the teacher's work included. Default: {DEFAULT_MINUTES:g}, but for mlp.", gt=0
    )
    steps: int | None = option(
        None, f"Train for this many steps instead, which is repeatable. Default: {MLP_STEPS:,} for mlp.", ge=1
    )
    seed: int = option(0, "Seeds the held-out pictures, the weights, the batches and the noise.", ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("give --minutes or --steps, not both")
        if self.student == "mlp" and (self.sigma or self.student_precision == "bf16"):
            raise ValueError("an mlp student has no noise and no bf16; its one trade-off is --against-steps")
        if self.student == "mlp" and (self.student_size or 0) > _LARGEST_MLP:
            raise ValueError(f"an mlp student's side is at most {_LARGEST_MLP}")
        if self.sigma and self.against_steps:
            raise ValueError("give --sigma or --against-steps, not both")
        return self


class HardenData(GallerySettings):
    queries: Path | None = location(
        None, "The audit's queries. Their references are kept from the student.", heading="Data"
    )
    encoding: str | None = option(None, "The queries file's text encoding, if it is not UTF-8.")


class HardenSettings(Grouped):
    hardening: StudentSettings
    retriever: RetrieverSettings
    data: HardenData
    machine: BatchSettings

    @property
    def architecture(self) -> str:
        """An mlp cannot stand in for the tower of inversion or CIG, and has no noise and no bf16."""
        wanted = self.hardening
        of_a_vote = wanted.sigma or wanted.student_precision == "bf16" or (wanted.student_size or 0) > _LARGEST_MLP
        return wanted.student or ("resnet18" if of_a_vote or self.retriever.composer in ("inversion", "cig") else "mlp")


HARDEN_KEYS = options_of(StudentSettings, ModelSpec, HardenData, BatchSettings).keys()


def harden_settings(config: Path | None, flags: Mapping[str, Any]) -> HardenSettings:
    """An audit.toml gives the retriever, the gallery and the queries. Its out, sigma and seed are the audit's."""
    return of_command(HardenSettings, config, flags, only=HARDEN_KEYS, not_from_file={"out", "sigma", "seed"})


class ScanOptions(Options):
    queries: Path | None = location(
        None,
        "Real queries to probe with: a queries file, which needs no targets, or a folder of photos.",
        heading="Scanning",
    )
    encoding: str | None = option(None, "The queries file's text encoding, if it is not UTF-8.")
    false_alarms: float = option(0.01, "The share of honest pictures that may be flagged, as a fraction.", gt=0, le=0.2)
    hardened: Path | None = location(None, "A student from `cig-audit harden`, for a second opinion.")


class ScanSettings(Grouped):
    scan: ScanOptions
    retriever: ModelSpec
    data: GallerySettings
    machine: BatchSettings


SCAN_KEYS = options_of(ScanSettings).keys() - {"pseudo_targets"}


def scan_settings(config: Path | None, flags: Mapping[str, Any]) -> ScanSettings:
    """An audit.toml gives the retriever, the gallery, the queries and the student."""
    return of_command(ScanSettings, config, flags, only=SCAN_KEYS)


class Limits(Options):
    max_bytes: int = option(25_000_000, "The largest request. More gives 413.", gt=0, heading="Limits")
    max_pixels: int = option(64_000_000, "The largest picture. More gives 413.", gt=0, le=MAX_PIXELS)
    max_text: int = option(1000, "The longest text, in characters. More gives 413.", ge=0)
    upload_seconds: float = option(30.0, "How long an upload may take. Longer gives 408.", gt=0)
    answer_seconds: float = option(300.0, "How long a search may take. Longer gives 504.", gt=0)
    deployed_seconds: float = option(
        DEPLOYED_SECONDS, "How long a guard waits for the deployed search, before it answers alone.", gt=0
    )
    workers: int = option(2, "Requests that are worked on at once.", gt=0)
    max_waiting: int = option(16, "Further requests that may wait. More give 503.", ge=0)
    recheck_seconds: float = option(60.0, "The pause between checks of the gallery and the retriever.", gt=0)
