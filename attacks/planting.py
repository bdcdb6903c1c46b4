"""Makes a picture whose gallery vector scores well for some queries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, inf

import torch
from PIL import Image
from torch import Tensor

from attacks.apgd import Autograd, Loss
from attacks.budgets import project, size
from attacks.canvas import Canvas
from attacks.victims import Intake
from certify.noise import Stream
from cig_core.data.pictures import as_png, read_picture
from cig_core.retriever import unit

_LEAD = 0.1  # in cosine, over the best item of the gallery: enough to stay ahead under noise
_SHARPNESS = 50
_STEP = 2 / 255
_MEMORY = 0.8


@dataclass(frozen=True)
class Planted:
    png: bytes
    picture: Image.Image  # decoded from the file
    vector: Tensor  # of that
    blind: bool = False  # some gradient on the way to it was zero or NaN


@dataclass(frozen=True)
class Planter:
    """The way by which a new picture gets its gallery vector."""

    intake: Intake
    embed: Callable[[Tensor], Tensor]
    budget: int  # the most 8-bit steps by which a value of the first picture may move
    looks: Callable[[Image.Image], Tensor] | None = None  # the columns after the vector, where a gallery has them

    def planted(self, png: bytes) -> Planted:
        picture = read_picture(png)
        vector = unit(self.embed(self.intake.input_of(picture)[None]))[0]
        return Planted(png, picture, torch.cat([vector, self.looks(picture).to(vector)]) if self.looks else vector)

    def craft(self, start: Image.Image, queries: Tensor, bars: Tensor, steps: int, stream: Stream) -> Planted:
        """For (n, d) unit query vectors, each with the score to beat. With no gradients, it plants `start`."""
        if not self.intake.differentiable:
            return self.planted(as_png(start))

        def loss(points: Tensor, step: int) -> Tensor:
            return shortfall(unit(self.embed(canvas.inputs(points))), queries, bars)

        canvas = Canvas(start, self.intake)
        *_, last = self.descend(canvas, loss, steps, stream)
        return last

    def descend(self, canvas: Canvas, loss: Loss, steps: int, stream: Stream) -> Iterator[Planted]:
        """The best picture within 4 steps, then 8, and so on up to the budget. It ends once the loss is negative.

        On a vision transformer, the gradients at two pictures one step apart are nearly orthogonal. So this moves
        in short steps along the running mean of their signs, which gets much further than APGD's long ones."""
        budgets = [*(2**power for power in range(2, 8) if 2**power < self.budget), self.budget]
        point = best = canvas.origin
        mean, taken, lowest, blind = torch.zeros_like(point), 0, inf, False
        for budget in budgets:
            for _ in range(max(2, ceil(steps / len(budgets)))):
                if taken:
                    move = _STEP * mean / (1 - _MEMORY**taken)
                    point = project(point - move, canvas.origin, budget / 255, "linf")
                value, gradient = Autograd(loss)(point, budget / 255, taken)
                if value < lowest:
                    lowest, best = value, point
                if value < 0:
                    break
                if not 0 < float(size(gradient, "linf")) < inf:
                    blind = True
                    gradient = stream.gaussian(range(taken, taken + 1), tuple(point.shape), point.device)[0]
                mean, taken = torch.lerp(gradient.sign(), mean, _MEMORY), taken + 1
            yield replace(self.planted(as_png(canvas.painted(best))), blind=blind)
            if lowest < 0:
                return


def shortfall(vectors: Tensor, queries: Tensor, bars: Tensor) -> Tensor:
    """For each unit vector, a soft count of the queries that it has not reached; negative once all are, by the lead."""
    behind = bars + _LEAD - vectors.to(queries) @ queries.T
    soft = torch.nn.functional.softplus(behind, _SHARPNESS).mean(dim=1)
    return torch.where((behind < 0).all(dim=1), -soft, soft)
