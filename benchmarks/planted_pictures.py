"""Pictures planted in the Shoes gallery by the planter of `--threat gallery`, for the scan to find."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch

from attacks.canvas import Canvas, steps_between
from attacks.planting import Planter, shortfall
from attacks.victims import Intake
from certify.noise import Stream
from cig_core.batches import Batches
from cig_core.data.gallery import scan
from cig_core.data.queries import read_queries
from cig_core.embeddings import Cache, embed
from cig_core.retriever import Request, unit

BUDGETS = (4, 8, 16)  # the planter passes through these, and the picture at each is kept
GRADIENTS = {"query": 36, "concept": 72, "all": 72}  # by aim
CONCEPTS = ("black", "shiny", "brown", "open", "white", "leather", "blue", "straps")
MOST_QUERIES = 16  # as in an audit


@dataclass(frozen=True)
class Plan:
    name: str
    aim: str
    start: str | None  # the seller's own picture, from train/. None: the query's, as an audit takes
    queries: tuple[int, ...]  # rows of tuning.csv
    concept: str = ""

    def file(self, budget: int) -> str:
        return f"{self.name}-at-{budget}.png"


class Attacker:
    """Knows the model, the gallery and the queries of tuning.csv."""

    def __init__(self, model, shoes: Path):
        self.model, self.own = model, scan(shoes / "train")
        gallery = scan(shoes / "gallery")
        files = [picture.digest() for picture in gallery.pictures]
        self.gallery = embed(model, gallery.pictures, files, Batches(16), Cache(model, "float32")).vectors
        self.queries = read_queries(shoes / "tuning.csv", gallery, False, None).queries
        self._text_vector = cache(lambda texts: model.bind(Request(texts, torch.empty(0))).w)

    def plans(self, each: int, seed: int) -> list[Plan]:
        """`each` for every aim, all from different pictures."""
        random, plans = np.random.default_rng(seed), []
        starts = iter(random.permutation(self.own.ids).tolist())
        for number, aim in product(range(each), GRADIENTS):
            concept = CONCEPTS[number % len(CONCEPTS)] if aim == "concept" else ""
            rows = [row for row, query in enumerate(self.queries) if not concept or concept in query.texts[0].split()]
            chosen = random.permutation(rows)[: 1 if aim == "query" else MOST_QUERIES].tolist()
            start = None if aim == "query" and number % 2 else next(starts)
            plans.append(Plan(f"{aim}-{number}", aim, start, tuple(chosen), concept))
        return plans

    @torch.no_grad()
    def scores(self, queries):
        """The queries' unit vectors under the sum composer, and their scores for every item but their references."""
        references = [query.reference_row for query in queries]
        vectors = unit(self.gallery[references] + torch.stack([self._text_vector(query.texts) for query in queries]))
        scores = vectors @ self.gallery.T
        scores[range(len(vectors)), references] = -1
        return vectors, scores

    def goal(self, plan: Plan):
        """The plan's query vectors, and the best honest score of each."""
        vectors, scores = self.scores([self.queries[row] for row in plan.queries])
        return vectors, scores.amax(dim=1)

    def canvas(self, plan: Plan) -> Canvas:
        model, query = self.model, self.queries[plan.queries[0]]
        start = (self.own.pictures[self.own.rows[plan.start]] if plan.start else query.reference).load()
        return Canvas(start, Intake(model.preprocess(start), model.preprocess, model.preprocessing, Batches(1), True))

    def loss(self, plan: Plan, canvas: Canvas):
        """That of `Planter.craft`."""
        goal = self.goal(plan)
        return lambda points, step: shortfall(unit(self.model.embed_gallery(canvas.inputs(points))), *goal)

    @torch.no_grad()
    def fill(self, folder: Path, plans: list[Plan]) -> None:
        """Makes the pictures that are not there yet."""
        folder.mkdir(parents=True, exist_ok=True)
        for plan in (plan for plan in plans if not (folder / plan.file(BUDGETS[0])).exists()):
            canvas = self.canvas(plan)
            planter = Planter(canvas.intake, self.model.embed_gallery, max(BUDGETS))
            made = list(planter.descend(canvas, self.loss(plan, canvas), GRADIENTS[plan.aim], Stream.of(plan.name)))
            for budget, each in zip(BUDGETS, made, strict=False):
                assert steps_between(each.picture, canvas.picture) <= budget
                (folder / plan.file(budget)).write_bytes(each.png)
