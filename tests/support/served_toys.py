"""Retrievers that show how a server treats them. Each behaves during an audit; a request's text sets it off."""

import os
import time
from functools import cache
from pathlib import Path

import torch

from cig_audit import ServedRetriever
from cig_audit.store import read_run
from cig_core.data.preprocessing import to_image, to_tensor
from tests.support.toys import Linear


class Brightness:
    """Finds the white item if the picture's mean is above one half, and else the black one.

    Under noise, that mean is normal with deviation σ/√192, so the chance of each vote is known exactly.
    """

    image_size = 8

    def embed_gallery(self, images):
        """An item that is not of one colour gets no vote."""
        is_plain = (images.std(dim=(1, 2, 3)) < 0.01).float()[:, None]
        return is_plain * self.embed_query(images, "") + (1 - is_plain) * torch.tensor([0.0, 0.0, 1.0])

    def embed_query(self, images, text):
        bright = (images.mean(dim=(1, 2, 3)) > 0.5).float()
        return torch.stack([bright, 1 - bright, 0 * bright], dim=1)


class Unhelpful:
    """The worst deployed list: it fills every place that it can, and never with what was sought."""

    image_size = 8

    def search(self, images, text, k):
        return [[f"item-{number:02}.png" for number in range(k)] for _ in images]


class Backend:
    """Its weights are elsewhere, and can be replaced while it runs."""

    image_size = 8

    def embed_gallery(self, images):
        return _linear(os.environ["TOY_SEED"]).embed_gallery(images)

    def embed_query(self, images, text):
        return self.embed_gallery(images)


@cache
def _linear(seed):
    return Linear(int(seed))


class Brittle(Linear):
    """A ripple lets one step move the plain retriever far. Under noise it is only a little more noise."""

    def embed_query(self, images, text):
        return self.embed_gallery(images + 0.2 * torch.sin(200 * images))


class Scripted(Linear):
    inside = 0

    def embed_query(self, images, text):
        embedded = self.embed_gallery(images)
        if text == "nan above":
            embedded[images[:, 0, 0, 0] > 0.5] = torch.nan
        elif text == "all nan":
            embedded *= torch.nan
        elif text == "outage":
            raise ConnectionError("the backend at 10.1.2.3 is down")
        elif text == "only global randomness":
            embedded = torch.randn_like(embedded)
        elif text == "alone":
            self.inside += 1
            time.sleep(0.02)
            assert self.inside == 1
            self.inside -= 1
        elif text.startswith("wait in "):
            folder = Path(text.removeprefix("wait in "))
            (folder / "entered").touch()
            wait_until((folder / "released").exists)
        return embedded


class ShrinksInPlace(Linear):
    def preprocess(self, image):
        image.thumbnail((8, 8))
        return to_tensor(image.resize((8, 8)))


class ShrinksACopy(ShrinksInPlace):
    def preprocess(self, image):
        return super().preprocess(image.copy())


def _is_refused(image):
    return image.std() == 0 or image[0, 0, 0] > 0.95


class Picky(Linear):
    def embed_query(self, images, text):
        return None if any(map(_is_refused, images)) else self.embed_gallery(images)


class PickyRanker:
    image_size = 8

    def search(self, images, text, k):
        return [None if _is_refused(image) else ["item-00"] for image in images]


class Voter:
    """A plug-in that hides a service which votes already."""

    image_size, pixels = 8, "8bit"

    def __init__(self):
        served = ServedRetriever(run := Path(os.environ["TOY_RUN"]), retriever=read_run(run).local["retriever"])
        self.search = lambda images, text, k: [served.search(to_image(image), text) for image in images]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
