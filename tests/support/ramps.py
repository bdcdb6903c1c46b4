"""The ramp, whose embedding follows a picture's mean brightness so that its true radius is known, and faulty ones.

The gallery is a bright picture, which is the target, and a dark one. The target is first exactly while the mean
brightness exceeds ½, with noise or without. So a reference of brightness b has the true radius (b − ½)·√D.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch

from cig_core.errors import InputError
from tests.support.world import save

SIDE = 8
ROOT_D = (3 * SIDE**2) ** 0.5
FILE = Path(__file__)


def ramp_world(world, levels=(140, 150, 160, 170)):
    """Turns the toy world into the ramp's, and gives each query's true radius."""
    for picture in world.gallery.iterdir():
        picture.unlink()
    save(np.full((SIDE, SIDE, 3), 205), world.gallery / "bright.png")
    save(np.full((SIDE, SIDE, 3), 50), world.gallery / "dark.png")
    for number, level in enumerate(levels):
        save(np.full((SIDE, SIDE, 3), level), world.root / f"ref-{number}.png")
    world.ask(*(f"q{number},ref-{number}.png,text {number},bright" for number in range(len(levels))))
    return {f"q{number}": (level / 255 - 0.5) * ROOT_D for number, level in enumerate(levels)}


def _embedded(brightness):
    return torch.stack([10 * (brightness - 0.5), torch.ones_like(brightness)], dim=1)


class Ramp:
    image_size = SIDE

    def brightness(self, images, text):
        return images.mean(dim=(1, 2, 3))

    def embed_gallery(self, images):
        return _embedded(images.mean(dim=(1, 2, 3)))

    def embed_query(self, images, text):
        return _embedded(self.brightness(images, text))


class RankingRamp:
    image_size = SIDE
    brightness = Ramp.brightness

    def search(self, images, text, k):
        orders = (["bright", "dark"] if value > 0.5 else ["dark", "bright"] for value in self.brightness(images, text))
        return [order[:k] for order in orders]


def _shift():
    """The ramp's weights, which lie in a file that no hash sees."""
    return float(Path(os.environ["RAMP_WEIGHTS"]).read_text())


def _redeployed(values, text, calls):
    if text == os.environ["RAMP_REDEPLOY_AT"] and len(values) > 20:
        Path(os.environ["RAMP_WEIGHTS"]).write_text("0.2")
    return values + _shift()


def _unavailable_once(values, text, calls):
    if calls == int(os.environ["RAMP_FAILS_AT"]):
        raise ConnectionError("HTTP 503")
    return values


def _exiting(values, text, calls):
    return sys.exit() if text == "text 1" else values


FAULTS = {
    "none": lambda values, text, calls: values,
    "first_row": lambda values, text, calls: values[:1].expand(len(values)),
    "last_row": lambda values, text, calls: values[-1:].expand(len(values)),
    "reversed": lambda values, text, calls: values.flip(0),
    "sorted": lambda values, text, calls: values.sort().values,
    "past_row_64": lambda values, text, calls: values[torch.arange(len(values)) % 64],
    "batch_mean": lambda values, text, calls: (values + values.mean()) / 2,
    "weights_file": lambda values, text, calls: values + _shift(),
    "redeployed": _redeployed,
    "unavailable_once": _unavailable_once,
    "exiting": _exiting,
}


def make():
    """RAMP_KIND, RAMP_FAULT and RAMP_NOISE in the environment say which."""
    ramp = RankingRamp() if os.environ.get("RAMP_KIND") == "ranking" else Ramp()
    fault, calls = FAULTS[os.environ.get("RAMP_FAULT", "none")], iter(range(10**9))
    own = np.random.default_rng(0)  # which the audit's seed does not reach
    noise = {
        "none": torch.zeros,
        "unseeded": lambda count: torch.from_numpy(own.normal(0, 0.003, count)).float(),
        "seeded": lambda count: 0.003 * torch.randn(count),
    }[os.environ.get("RAMP_NOISE", "none")]

    def brightness(images, text):
        return fault(images.detach().mean(dim=(1, 2, 3)), text, next(calls)) + noise(len(images))

    ramp.brightness = brightness
    return ramp


class OtherWidth(Ramp):
    def embed_query(self, images, text):
        return super().embed_query(images, text).repeat(1, 2 if text == "text 1" else 1)


class OtherTextWidth(Ramp):
    def text_vector(self, text):
        return torch.zeros(3 if text == "text 1" else 2)


class RandomText(Ramp):
    def text_vector(self, text):
        return torch.randn(2)


class RandomPreprocess(Ramp):
    def preprocess(self, image):
        return torch.tensor(np.array(image.resize((SIDE, SIDE)))).permute(2, 0, 1) / 255 * torch.rand(())


class BadInputInMidQuery(Ramp):
    def embed_query(self, images, text):
        if text == "text 1" and len(images) > 20:
            raise InputError("this text cannot be audited")
        return super().embed_query(images, text)


class DarkerForLongerTexts(Ramp):
    def brightness(self, images, text):
        return images.mean(dim=(1, 2, 3)) - 0.01 * (len(text) - 6)
