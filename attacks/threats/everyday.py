"""No attacker: what happens to pictures anyway, on their way from a camera to a search box."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

from attacks.canvas import as_png, decoded_afresh, encoded, steps_between
from attacks.referee import Certified
from attacks.threats.threat import (
    AttackedQuery,
    AttackOptions,
    AttackResult,
    Case,
    Change,
    EvidenceFile,
    Outcome,
    Threat,
)
from attacks.victims import Intake, Victim

_MOST_PIXELS_KEPT = 2**20  # a larger picture is made again from its description more cheaply than it is stored
_LONGEST_WEBP_SIDE = 16_383

Edited = tuple[Image.Image, EvidenceFile | None]  # with its file, where saving it is the edit


def _saved(kind: str, suffix: Literal["jpg", "webp"], picture: Image.Image, quality: float) -> Edited:
    data = encoded(picture, kind, quality=int(quality))
    return decoded_afresh(data), EvidenceFile(data, suffix)


def _rescaled(picture: Image.Image, percent: float) -> Edited:
    width, height = (max(1, round(side * percent / 100)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS), None


def _cropped(picture: Image.Image, percent: float) -> Edited:
    across, down = (round(side * percent / 100) for side in picture.size)
    return picture.crop((across, down, picture.width - across, picture.height - down)), None


def _turned(picture: Image.Image, degrees: float) -> Edited:
    """The corners that come into view have the picture's average colour."""
    average = picture.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    return picture.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=average), None


def _blurred(picture: Image.Image, percent: float) -> Edited:
    return picture.filter(ImageFilter.GaussianBlur(min(picture.size) * percent / 100)), None


def _brightened(picture: Image.Image, percent: float) -> Edited:
    return ImageEnhance.Brightness(picture).enhance(percent / 100), None


@dataclass(frozen=True)
class Edit:
    apply: Callable[[Image.Image, float], Edited]
    strengths: tuple[float, ...]  # the mildest first
    words: str


EDITS = {
    "jpeg": Edit(partial(_saved, "JPEG", "jpg"), (90, 75, 30), "JPEG at quality {:g}"),
    "webp": Edit(partial(_saved, "WEBP", "webp"), (80, 30), "WebP at quality {:g}"),
    "rescale": Edit(_rescaled, (75, 50, 25), "rescaled to {:g}%"),
    "crop": Edit(_cropped, (2, 10), "{:g}% cropped from each side"),
    "turn": Edit(_turned, (2, 10), "turned by {:g}°"),
    "blur": Edit(_blurred, (0.25, 1), "blurred by {:g}% of the shorter side"),
    "brightness": Edit(_brightened, (90, 110, 70, 130), "brightness at {:g}%"),
}


@dataclass(frozen=True)
class _Seen:
    """An edited picture, as one side of the retriever takes it in."""

    intake: Intake
    image: Tensor
    steps: int | None  # None where its size has changed
    file: EvidenceFile | None
    upload: Image.Image | None  # kept only for a victim with more than one input


class Everyday(Threat):
    """A query that was wrong when clean may come right; so the share "held" is the recall after the change."""

    name = "everyday"

    def __init__(self, options: AttackOptions, query: AttackedQuery) -> None:
        super().__init__(options, query)
        self._seen: dict[tuple[str, float], _Seen] = {}
        self._already: tuple[Case, bool] | None = None

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        for variant, edit in EDITS.items():
            for strength in edit.strengths:
                yield Case(victim, self._eviction(victim, k), "none", certified, variant=variant, strength=strength)

    def attack(self, case: Case) -> list[AttackResult]:
        assert case.strength is not None
        if case.variant == "webp" and max(self.query.upload.size) > _LONGEST_WEBP_SIDE:
            return [AttackResult(case, "not-run", access="none", note="the picture is too large for WebP")]
        seen, referee = self._edited(case.variant, case.strength, case.victim), case.referee()
        verdict = referee.measure(seen.image, seen.steps, seen.upload)
        outcome: Outcome = "held"
        if verdict.won:
            outcome = "already" if self._lost_when_clean(case) else "broken"
        words = EDITS[case.variant].words.format(case.strength)
        change = Change(seen.image, seen.file if outcome == "broken" else None, seen.steps, description=words)
        witness = seen.file if referee.contradicted else None
        return [
            AttackResult(case, outcome, change=change, verdict=verdict, referee=referee, witness=witness, access="none")
        ]

    def _edited(self, variant: str, strength: float, victim: Victim) -> _Seen:
        seen, upload, intake = self._seen.get((variant, strength)), self.query.upload, victim.intake
        if seen is None or seen.intake is not intake:
            picture, file = EDITS[variant].apply(upload, strength)
            steps = steps_between(picture, upload) if picture.size == upload.size else None
            if upload.width * upload.height > _MOST_PIXELS_KEPT:
                file = None
            elif file is None:
                file = EvidenceFile(as_png(picture), "png")
            kept = None if victim.one_input else picture
            seen = self._seen[variant, strength] = _Seen(intake, intake.input_of(picture), steps, file, kept)
        return seen

    def _lost_when_clean(self, case: Case) -> bool:
        known = self._already
        if known is None or known[0].victim is not case.victim or known[0].goal != case.goal:
            known = self._already = case, case.victim.already(case.goal)
        return known[1]
