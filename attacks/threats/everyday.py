"""Common corruptions: what happens to a query with no attacker, on its way from a camera and a keyboard to a search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from torch import Tensor

from attacks.canvas import steps_between
from attacks.threats.text import slips
from attacks.threats.threat import AttackResult, Case, Change, EvidenceFile, Outcome, Threat
from attacks.victims import Intake, Verdict, Victim
from certify.noise import Stream
from certify.rankers import Texts
from cig_core.data.pictures import as_png, encoded, read_picture

_MOST_PIXELS_KEPT = 2**20  # a larger picture is made again from its description more cheaply than it is stored
_LONGEST_WEBP_SIDE = 16_383
_GRAINS = 224  # of noise, along the shorter side. A model's resize would average finer ones away
_SLIPS = (1, 2, 4)


def _saved(kind: str, picture: Image.Image, quality: float) -> Image.Image:
    return read_picture(encoded(picture, kind, quality=int(quality)))


def _rescaled(picture: Image.Image, percent: float) -> Image.Image:
    width, height = (max(1, round(side * percent / 100)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def _cropped(picture: Image.Image, percent: float) -> Image.Image:
    across, down = (round(side * percent / 100) for side in picture.size)
    return picture.crop((across, down, picture.width - across, picture.height - down))


def _turned(picture: Image.Image, degrees: float) -> Image.Image:
    """The corners that come into view have the picture's average colour."""
    average = picture.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    return picture.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=average)


def _blurred(picture: Image.Image, percent: float) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(min(picture.size) * percent / 100))


def _noisy(picture: Image.Image, steps: float) -> Image.Image:
    """The picture alone decides the draw, so that any two runs meet the same change."""
    width, height = (round(side * min(1, _GRAINS / min(picture.size))) for side in picture.size)
    rng = Stream.of("everyday noise", picture.histogram()).generator()
    grains = Image.fromarray(rng.normal(128, steps, (height, width, 3)).round().clip(0, 255).astype("uint8"))
    return ImageChops.add(picture, grains.resize(picture.size, Image.Resampling.NEAREST), offset=-128)


def _enhanced(quality: Callable[[Image.Image], Any], picture: Image.Image, percent: float) -> Image.Image:
    return quality(picture).enhance(percent / 100)


def _watermarked(picture: Image.Image, opacity: float) -> Image.Image:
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
    return Image.composite(layer.convert("RGB"), picture, layer)


@dataclass(frozen=True)
class Edit:
    apply: Callable[[Image.Image, float], Image.Image]
    strengths: tuple[float, ...]  # one for each severity, the mildest first
    words: str


EDITS = {
    "jpeg": Edit(partial(_saved, "JPEG"), (90, 75, 30), "JPEG at quality {:g}"),
    "webp": Edit(partial(_saved, "WEBP"), (80, 30, 10), "WebP at quality {:g}"),
    "rescale": Edit(_rescaled, (75, 50, 25), "rescaled to {:g}%"),
    "blur": Edit(_blurred, (0.25, 1, 2), "blurred by {:g}% of the shorter side"),
    "noise": Edit(_noisy, (5, 15, 30), "noise of {:g} steps"),
    "darker": Edit(partial(_enhanced, ImageEnhance.Brightness), (90, 70, 40), "brightness at {:g}%"),
    "brighter": Edit(partial(_enhanced, ImageEnhance.Brightness), (110, 130, 170), "brightness at {:g}%"),
    "contrast": Edit(partial(_enhanced, ImageEnhance.Contrast), (80, 50, 25), "contrast at {:g}%"),
    "crop": Edit(_cropped, (2, 10, 20), "{:g}% cropped from each side"),
    "turn": Edit(_turned, (2, 10, 30), "turned by {:g}°"),
    "watermark": Edit(_watermarked, (25, 50, 100), "a watermark at {:g}% opacity"),
    "mirror": Edit(lambda picture, _: ImageOps.mirror(picture), (1,), "mirrored"),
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


@dataclass(eq=False)
class Everyday(Threat):
    """A query that was wrong when clean may come right; so the share "held" is the recall after the change."""

    name = "everyday"
    unit = "none"
    # A victim keeps its answers for as long as it and its inputs are kept, which saves asking again for the next K.
    _inputs: dict[tuple[Intake, str], tuple[Tensor, int | None]] = field(default_factory=dict)  # with their steps
    _reworded: dict[tuple[Victim, Texts], Victim] = field(default_factory=dict)

    def cases(self, eviction: Case) -> Iterator[Case]:
        for variant, edit in EDITS.items():
            yield from (replace(eviction, variant=variant, strength=strength) for strength in edit.strengths)
        for count, texts in mistyped(self.query.texts):
            yield replace(eviction, variant="typos", strength=count, texts=texts)
        for text in self.query.paraphrases:
            yield replace(eviction, variant="paraphrase", texts=(text,))

    def attack(self, case: Case) -> list[AttackResult]:
        found = self._of_picture(case) if case.texts is None else self._of_texts(case, case.texts)
        return [replace(found, access="none")]

    def _of_picture(self, case: Case) -> AttackResult:
        assert case.strength is not None
        if case.variant == "webp" and max(self.upload.size) > _LONGEST_WEBP_SIDE:
            return AttackResult(case, "not-run", note="the picture is too large for WebP")
        edit, intake, referee = EDITS[case.variant], case.victim.intake, case.referee()
        picture = cache(partial(edit.apply, self.upload, case.strength))  # they may be too large to keep them all
        words = edit.words.format(case.strength)
        if (intake, words) not in self._inputs:
            steps = steps_between(picture(), self.upload) if picture().size == self.upload.size else None
            self._inputs[intake, words] = intake.input_of(picture()), steps
        image, steps = self._inputs[intake, words]
        verdict = referee.judge(image, steps, None if case.victim.one_input else picture(), picked=False)
        outcome, file = _outcome(case, verdict), None
        if (outcome == "broken" or referee.contradicted) and prod(self.upload.size) <= _MOST_PIXELS_KEPT:
            file = EvidenceFile(as_png(picture()), "png")
        found = AttackResult(case, outcome, change=Change(image, file, steps, description=words), verdict=verdict)
        return replace(found, referee=referee, witness=file if referee.contradicted else None)

    def _of_texts(self, case: Case, texts: Texts) -> AttackResult:
        reworded = self._reworded.setdefault((case.victim, texts), case.victim.reranked(partial(replace, texts=texts)))
        verdict = reworded.verdict(reworded.intake.x, case.goal, picked=False)
        words = "a paraphrase" if case.strength is None else f"typing slips: {case.strength:g}"
        change = Change(text=" | ".join(texts), description=words)
        return AttackResult(case, _outcome(case, verdict), change=change, verdict=verdict)


def _outcome(case: Case, verdict: Verdict) -> Outcome:
    if not verdict.won:
        return "held"
    return "already" if case.victim.already(case.goal) else "broken"
