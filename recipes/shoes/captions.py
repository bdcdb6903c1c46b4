"""Model-labelled captions: CLIP picks each picture's colour, material, kind and details from short lists."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cig_core.models.encoders import PREFIX, TextTower
from cig_core.retriever import unit
from recipes.shoes.pictures import COLOURS

MATERIALS = ("leather", "suede", "shiny", "patent", "satin", "canvas", "metallic", "woven", "snakeskin", "floral")
KINDS = ("ballet flat", "loafer", "flat sandal", "slip-on", "pump", "stiletto", "wedge", "slingback", "platform pump")
DETAILS = (
    *("a bow", "a buckle", "straps", "laces", "a flower", "studs", "ruffles", "stitching", "an animal print"),
    *("an open toe", "a pointed toe", "a round toe", "a square toe"),
    *("a high heel", "a low heel", "a chunky heel", "a thin heel", "a flat sole", "a thick sole"),
)
_CENTRING = 0.7  # the share of a phrase's mean score that is taken off, since CLIP favours some for every picture


@dataclass(frozen=True)
class Labels:
    colour: str
    material: str
    kind: str
    detail: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.material} {self.kind} that has {self.detail}"


@torch.no_grad()
def labelled(tower: TextTower, features: Tensor) -> list[Labels]:
    def best(template: str, phrases: tuple[str, ...]) -> list[str]:
        scores = unit(features) @ unit(tower.embed([f"{PREFIX} {template.format(each)}" for each in phrases])).T
        return [phrases[index] for index in (scores - _CENTRING * scores.mean(0)).argmax(1)]

    columns = (
        best("a {} shoe", tuple(COLOURS)),
        best("a {} shoe", MATERIALS),
        best("a {} shoe", KINDS),
        best("a shoe with {}", DETAILS),
    )
    return [Labels(*row) for row in zip(*columns, strict=True)]
