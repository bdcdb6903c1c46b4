"""Common corruptions: what happens to a query with no attacker, on its way from a camera and a keyboard to a search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from torch import Tensor

from attacks.canvas import as_png, decoded_afresh, encoded, steps_between
from attacks.referee import Certified
from attacks.threats.text import slips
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
from attacks.victims import Intake, Verdict, Victim
from certify.noise import Stream
from certify.rankers import Texts

_MOST_PIXELS_KEPT = 2**20  # a larger picture is made again from its description more cheaply than it is stored
_LONGEST_WEBP_SIDE = 16_383
_GRAINS = 224  # of noise, along the shorter side. A model's resize would average finer ones away
_SLIPS = (1, 2, 4)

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


def _mirrored(picture: Image.Image, _: float) -> Edited:
    return ImageOps.mirror(picture), None


def _blurred(picture: Image.Image, percent: float) -> Edited:
    return picture.filter(ImageFilter.GaussianBlur(min(picture.size) * percent / 100)), None


def _noisy(picture: Image.Image, steps: float) -> Edited:
    """The picture alone decides the draw, so that any two runs meet the same change."""
    width, height = (round(side * min(1, _GRAINS / min(picture.size))) for side in picture.size)
    rng = Stream.of("everyday noise", picture.histogram()).generator()
    grains = Image.fromarray(rng.normal(128, steps, (height, width, 3)).round().clip(0, 255).astype("uint8"))
    return ImageChops.add(picture, grains.resize(picture.size, Image.Resampling.NEAREST), offset=-128), None


def _brightened(picture: Image.Image, percent: float) -> Edited:
    return ImageEnhance.Brightness(picture).enhance(percent / 100), None


def _faded(picture: Image.Image, percent: float) -> Edited:
    return ImageEnhance.Contrast(picture).enhance(percent / 100), None


def _watermarked(picture: Image.Image, opacity: float) -> Edited:
    """A white word with a black edge, which shows on any background, across the central square."""
    layer = Image.new("RGBA", picture.size)
    font = ImageFont.load_default(max(8, min(picture.size) // 5))
    alpha = round(255 * opacity / 100)
    ImageDraw.Draw(layer).text(
        (picture.width / 2, picture.height / 2),
        "SAMPLE",
        fill=(255, 255, 255, alpha),
        font=font,
        anchor="mm",
        stroke_width=max(1, min(picture.size) // 150),
        stroke_fill=(0, 0, 0, alpha),
    )
    return Image.composite(layer.convert("RGB"), picture, layer), None


@dataclass(frozen=True)
class Edit:
    apply: Callable[[Image.Image, float], Edited]
    strengths: tuple[float, ...]  # one for each severity, the mildest first
    words: str


EDITS = {
    "jpeg": Edit(partial(_saved, "JPEG", "jpg"), (90, 75, 30), "JPEG at quality {:g}"),
    "webp": Edit(partial(_saved, "WEBP", "webp"), (80, 30, 10), "WebP at quality {:g}"),
    "rescale": Edit(_rescaled, (75, 50, 25), "rescaled to {:g}%"),
    "blur": Edit(_blurred, (0.25, 1, 2), "blurred by {:g}% of the shorter side"),
    "noise": Edit(_noisy, (5, 15, 30), "noise of {:g} steps"),
    "darker": Edit(_brightened, (90, 70, 40), "brightness at {:g}%"),
    "brighter": Edit(_brightened, (110, 130, 170), "brightness at {:g}%"),
    "contrast": Edit(_faded, (80, 50, 25), "contrast at {:g}%"),
    "crop": Edit(_cropped, (2, 10, 20), "{:g}% cropped from each side"),
    "turn": Edit(_turned, (2, 10, 30), "turned by {:g}°"),
    "watermark": Edit(_watermarked, (25, 50, 100), "a watermark at {:g}% opacity"),
    "mirror": Edit(_mirrored, (1,), "mirrored"),
}


def mistyped(texts: Texts) -> Iterator[tuple[int, Texts]]:
    """With more and more typing slips, and their number. The texts alone decide the draw."""
    rng = Stream.of("everyday slips", texts).generator()
    typed = texts
    for count in range(1, max(_SLIPS) + 1):
        options = [(*typed[:i], slip, *typed[i + 1 :]) for i, text in enumerate(typed) for slip in slips(text)]
        options = [each for each in options if each not in (texts, typed) and any(map(str.isalpha, "".join(each)))]
        if not options:
            return
        typed = options[rng.integers(len(options))]
        if count in _SLIPS:
            yield count, typed


@dataclass(frozen=True)
class _Seen:
    """An edited picture, as one side of the retriever takes it in."""

    intake: Intake
    image: Tensor
    steps: int | None  # None where its size has changed
    file: EvidenceFile | None


class Everyday(Threat):
    """A query that was wrong when clean may come right; so the share "held" is the recall after the change."""

    name = "everyday"

    def __init__(self, options: AttackOptions, query: AttackedQuery) -> None:
        super().__init__(options, query)
        self._seen: dict[tuple[str, float], _Seen] = {}
        self._reworded: dict[tuple[Victim, Texts], Victim] = {}  # each keeps its answer for the next K
        self._already: tuple[Case, bool] | None = None

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        case = Case(victim, self._eviction(victim, k), "none")
        for variant, edit in EDITS.items():
            for strength in edit.strengths:
                yield replace(case, certified=certified, variant=variant, strength=strength)
        for count, texts in mistyped(self.query.texts):
            yield replace(case, variant="typos", strength=count, texts=texts)
        for text in self.query.paraphrases:
            yield replace(case, variant="paraphrase", texts=(text,))

    def attack(self, case: Case) -> list[AttackResult]:
        return [self._of_picture(case) if case.texts is None else self._of_texts(case, case.texts)]

    def _of_picture(self, case: Case) -> AttackResult:
        assert case.strength is not None
        edit, upload = EDITS[case.variant], self.query.upload
        words = edit.words.format(case.strength)
        if case.variant == "webp" and max(upload.size) > _LONGEST_WEBP_SIDE:
            note = "the picture is too large for WebP"
            return AttackResult(case, "not-run", change=Change(description=words), access="none", note=note)
        seen = self._edited(case.variant, case.strength, case.victim.intake)
        sent = None if case.victim.one_input else edit.apply(upload, case.strength)[0]  # too large to keep them all
        referee = case.referee()
        verdict = referee.measure(seen.image, seen.steps, sent)
        outcome = self._outcome(case, verdict)
        change = Change(seen.image, seen.file if outcome == "broken" else None, seen.steps, description=words)
        witness = seen.file if referee.contradicted else None
        return AttackResult(
            case, outcome, change=change, verdict=verdict, referee=referee, witness=witness, access="none"
        )

    def _of_texts(self, case: Case, texts: Texts) -> AttackResult:
        reworded = self._reworded.setdefault((case.victim, texts), case.victim.reranked(partial(replace, texts=texts)))
        verdict = reworded.measure(reworded.intake.x, case.goal)
        words = "a paraphrase" if case.strength is None else f"typing slips: {case.strength:g}"
        change = Change(text=" | ".join(texts), description=words)
        return AttackResult(case, self._outcome(case, verdict), change=change, verdict=verdict, access="none")

    def _edited(self, variant: str, strength: float, intake: Intake) -> _Seen:
        seen, upload = self._seen.get((variant, strength)), self.query.upload
        if seen is None or seen.intake is not intake:
            picture, file = EDITS[variant].apply(upload, strength)
            steps = steps_between(picture, upload) if picture.size == upload.size else None
            if upload.width * upload.height > _MOST_PIXELS_KEPT:
                file = None
            elif file is None:
                file = EvidenceFile(as_png(picture), "png")
            seen = self._seen[variant, strength] = _Seen(intake, intake.input_of(picture), steps, file)
        return seen

    def _outcome(self, case: Case, verdict: Verdict) -> Outcome:
        if not verdict.won:
            return "held"
        known = self._already
        if known is None or known[0].victim is not case.victim or known[0].goal != case.goal:
            known = self._already = case, case.victim.already(case.goal)
        return "already" if known[1] else "broken"
