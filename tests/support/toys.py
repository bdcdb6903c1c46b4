"""Small retrievers, sound and faulty, for the toy world."""

import os
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn


class Linear:
    image_size = 8

    def __init__(self, seed=0):
        self.weight = torch.linalg.qr(torch.randn(192, 24, generator=torch.Generator().manual_seed(seed)))[0]

    def embed_gallery(self, images):
        return (images.flatten(1) - 0.5) @ self.weight

    def embed_query(self, images, text):
        return self.embed_gallery(images)


class WithText(Linear):
    def text_vector(self, text):
        return 0.03 * torch.randn(24, generator=torch.Generator().manual_seed(zlib.crc32(text.encode())))


def _with(embed_query, base=Linear, **members):
    return type("Toy", (base,), {"embed_query": embed_query, **members})


def linear():
    return Linear()


def with_text():
    return WithText()


def text_inside():
    return _with(lambda self, images, text: self.embed_gallery(images) + self.text_vector(text), WithText)()


def hidden_weights():
    """Its weights are in a closure, where no hash can see them."""
    inner = Linear(int(os.environ["TOY_SEED"]))
    return _with(Linear.embed_query, embed_gallery=lambda _, images: inner.embed_gallery(images))()


def slow():
    def embed_query(self, images, text):
        time.sleep(float(os.environ.get("TOY_PAUSE", 0)))
        return self.embed_gallery(images)

    return _with(embed_query, WithText)()


def interrupted():
    def embed_query(self, images, text):
        if text == os.environ.get("TOY_INTERRUPT") and len(images) > 50:
            raise KeyboardInterrupt
        return self.embed_gallery(images)

    return _with(embed_query)()


def dying():
    """The first worker to sample query 2 is killed. Each leaves behind its copy of this file, and its address."""

    def embed_query(self, images, text):
        folder = Path(os.environ["TOY_FOLDER"])
        if str(os.getpid()) != os.environ["TOY_DRIVER"]:
            (folder / f"worker-{os.getpid()}").write_text(__file__)
            (folder / "address").write_text(sys.modules["ray"].util.get_node_ip_address())
            if text == "text 2" and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), 9)
        return self.embed_gallery(images)

    toy = _with(embed_query, WithText)()
    toy.threads = torch.tensor(torch.get_num_threads())  # as if its weights were rounded by the thread count
    return toy


def other_in_each_process():
    return Linear(os.getpid())


def nan_for_one():
    def embed_query(self, images, text):
        embedded = self.embed_gallery(images)
        if text == os.environ.get("TOY_NAN", "text 1") and len(images) > 50:
            embedded[37] = torch.nan
        return embedded

    return _with(embed_query)()


def misleading_gradient():
    """Its gradient is that of another model."""

    def embed_query(self, images, text):
        decoy = other.embed_gallery(images)
        return self.embed_gallery(images).detach() + 0.01 * (decoy - decoy.detach())

    other = Linear(1)
    return _with(embed_query)()


def similar():
    """Linear, with weights that are somewhat off."""
    toy = Linear()
    toy.weight = toy.weight + 0.5 * Linear(1).weight
    return toy


def black_box():
    return _with(lambda self, images, text: self.embed_gallery(images).detach().numpy())()


def flat_gradient():
    return _with(lambda self, images, text: self.embed_gallery((255 * images).round() / 255))()


def nan_gradient():
    return _with(lambda self, images, text: self.embed_gallery(images + (0 * images).sqrt()))()


def random_h():
    return _with(lambda self, images, text: self.embed_gallery(images + 0.05 * torch.randn_like(images)))()


def shared_randomness():
    return _with(lambda self, images, text: self.embed_gallery(images + 0.05 * torch.randn(3, 8, 8)))()


def own_shared_randomness():
    own = torch.Generator().manual_seed(0)
    return _with(lambda self, images, text: self.embed_gallery(images + torch.randn(3, 8, 8, generator=own)))()


def reseeding():
    def embed_query(self, images, text):
        latents = torch.tensor(np.random.default_rng(0).normal(size=images.shape)).float()
        return self.embed_gallery(images + 0.05 * latents)

    return _with(embed_query)()


def flippable():
    def preprocess(self, image):
        pixels = torch.tensor(np.array(image.resize((8, 8)))).permute(2, 0, 1) / 255
        return pixels.flip(2) if os.environ["TOY_FLIP"] == "yes" else pixels

    return _with(Linear.embed_query, preprocess=preprocess)()


def batch_dependent():
    return _with(lambda self, images, text: self.embed_gallery(images - 0.1 * images.mean(0)))()


def training_mode():
    return _with(Linear.embed_query, __init__=lambda self: setattr(self, "net", nn.Sequential(nn.Dropout())))()


def wrong_shape():
    return _with(lambda self, images, text: self.embed_gallery(images)[:, None])()


def wrong_dimension():
    return _with(lambda self, images, text: self.embed_gallery(images)[:, :5])()


def always_nan():
    return _with(lambda self, images, text: self.embed_gallery(images) * torch.nan)()


def normalising_preprocess():
    return _with(Linear.embed_query, preprocess=lambda self, image: torch.randn(3, 8, 8))()


def in_place():
    return _with(lambda self, images, text: images.sub_(0.5).flatten(1) @ self.weight)()


def counting():
    def embed_gallery(self, images):
        with open(os.environ["TOY_LOG"], "a") as log:
            print(len(images), file=log)
        return Linear.embed_gallery(self, images)

    return _with(lambda self, images, text: Linear.embed_gallery(self, images), embed_gallery=embed_gallery)()


class Ranker:
    """Searches the gallery in TOY_GALLERY, and returns only ids."""

    image_size = 8

    def __init__(self):
        self.inner, files = Linear(), sorted(Path(os.environ["TOY_GALLERY"]).iterdir())
        pixels = torch.tensor(np.stack([np.array(Image.open(file)) for file in files])).permute(0, 3, 1, 2) / 255
        self.ids = [file.stem for file in files]
        self.vectors = nn.functional.normalize(self.inner.embed_gallery(pixels)).tolist()  # as unseen as a server's

    def search(self, images, text, k):
        scores = self.inner.embed_gallery(images) @ torch.tensor(self.vectors).T
        return [[self.ids[row] for row in rows[:k]] for rows in scores.argsort(dim=1, descending=True, stable=True)]


def ranker():
    return Ranker()


class Movable(nn.Module):
    """Linear, as a network that cig-audit can move to a device."""

    image_size = 8

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", Linear().weight)

    embed_gallery, embed_query = Linear.embed_gallery, Linear.embed_query


def movable():
    return Movable()


def movable_with_preprocess():
    def preprocess(self, image):
        return torch.tensor(np.array(image.resize((8, 8)))).permute(2, 0, 1) / 255

    return _with(Linear.embed_query, Movable, preprocess=preprocess)()


def half_movable():
    mean = torch.full((3, 1, 1), 0.01)
    return _with(lambda self, images, text: self.embed_gallery(images - mean), Movable)()


def halving_denoiser():
    return lambda images, sigma: 0.5 + (images - 0.5) / (1 + sigma)


def negating_denoiser():
    return lambda images: 1 - images


def spelling():
    """It reads a text's very characters, and goes by them alone."""
    return _with(Linear.embed_query, text_vector=lambda self, text: 100 * WithText.text_vector(self, text))()


def blue_under_noise():
    """Every picture that is not of whole 8-bit steps gets one answer."""

    def embed_query(self, images, text):
        noisy = ((255 * images - (255 * images).round()).abs() > 0.01).flatten(1).any(dim=1, keepdim=True)
        item = torch.tensor(np.array(Image.open(os.environ["TOY_BLUE"]))).permute(2, 0, 1)[None] / 255
        return torch.where(noisy, self.embed_gallery(item), self.embed_gallery(images))

    return _with(embed_query)()


def random_gallery():
    def embed_gallery(self, images):
        return Linear.embed_gallery(self, images + 0.05 * torch.randn_like(images))

    return _with(lambda self, images, text: Linear.embed_gallery(self, images), embed_gallery=embed_gallery)()


def rounds_by_batch_size():
    return _with(lambda self, images, text: self.embed_gallery(images) + 5e-4 * (len(images) % 5))()


def raises_on_a_rare_copy():
    def embed_query(self, images, text):
        if (images[:, 0, 0, 0] - images[:, 0, 0, 1] > float(os.environ["TOY_RARE"])).any():
            raise ValueError("too bright")
        return self.embed_gallery(images)

    return _with(embed_query)()


def worst_lists():
    """A service that always returns the same items."""
    ids = [f"item-{i:02}" for i in range(11, -1, -1)]
    return type("Toy", (), {"image_size": 8, "search": lambda self, images, text, k: [ids[:k]] * len(images)})()
