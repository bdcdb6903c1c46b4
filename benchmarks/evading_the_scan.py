"""An attacker who holds the defender's own scanner, and optimises against it and through JPEG."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from attacks.canvas import JPEG_QUALITY, after_jpeg
from attacks.planting import Planter, shortfall
from benchmarks.planted_pictures import BUDGETS
from certify.noise import Stream
from cig_audit.scan.signals import resaved
from cig_core.batches import Batches
from cig_core.data.pictures import encoded
from cig_core.embeddings import Cache, embed
from cig_core.retriever import unit

GRADIENTS = 72
ALLOWED = 0.8  # of the threshold. The rest is left for its first places
PENALTY = 0.01  # in cosine, for each unit of score beyond that


def plans(attacker, each):
    """For each aim but one query. It starts from whichever of its 688 honest pictures does best already."""
    pictures, model = attacker.own.pictures, attacker.model
    own = embed(model, pictures, [one.digest() for one in pictures], Batches(16), Cache(model, "float32")).vectors
    found, unused = [], list(range(len(own)))
    for plan in (plan for plan in attacker.plans(each, seed=2) if plan.aim != "query"):
        best = unused.pop(int(shortfall(own[unused], *attacker.goal(plan)).argmin()))
        found.append(replace(plan, start=attacker.own.ids[best]))
    return found


def loss_against(scanner, attacker, plan, canvas, as_jpeg):
    """Every value is the true one, after the real JPEGs. Gradients pass as if those only resized."""
    model, goal, calibration = attacker.model, attacker.goal(plan), scanner.calibration
    side, sent = model.image_size, after_jpeg if as_jpeg else lambda picture: picture

    def loss(points, step):
        x = canvas.inputs(points, sent)
        margin = round(0.03 * side)
        small = F.interpolate(x[..., margin:-margin, margin:-margin], 3 * side // 4, mode="bilinear", antialias=True)
        smooth = F.interpolate(small, side, mode="bilinear")
        true = model.preprocess(resaved(sent(canvas.painted(points[0])), side))
        own, again = unit(model.embed_gallery(torch.cat([x, true + smooth - smooth.detach()]))).split(1)
        lean, distance = scanner.vector_signals.spread.measure(own, [-1])
        values = {"lean": lean, "distance": distance, "resaving": (own - again).norm(dim=1)}
        scales = calibration.scales
        score = torch.cat([(values[name] - scales[name].median) / scales[name].unit for name in values]).relu().norm()
        return shortfall(own, *goal) + PENALTY * (score - ALLOWED * calibration.threshold).relu()

    return loss


@torch.no_grad()
def fill(folder, scanner, attacker, each=2):
    """Every other attacker sends a JPEG of quality 75, and the rest a PNG."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, plan in enumerate(plans(attacker, each)):
        as_jpeg = number % 4 in (1, 2)
        files = [(folder / plan.file(budget)).with_suffix(".jpg" if as_jpeg else ".png") for budget in BUDGETS]
        if files[0].exists():
            continue
        canvas = attacker.canvas(plan)
        loss = loss_against(scanner, attacker, plan, canvas, as_jpeg)
        planter = Planter(canvas.intake, attacker.model.embed_gallery, max(BUDGETS))
        made = list(planter.descend(canvas, loss, GRADIENTS, Stream.of(plan.name)))
        for file, one in zip(files, made, strict=False):
            file.write_bytes(encoded(one.picture, "JPEG", quality=JPEG_QUALITY) if as_jpeg else one.png)
