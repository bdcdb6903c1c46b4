"""The baseline that needs no training, on the three example sets: rank by the text and the 16 × 16 thumbnail alone.

    python -m benchmarks.thumbnail_baseline

The score is linear in the picture, so the worst change has a closed form, and none of `certify` is used. The
thumbnail's weight is chosen on tuning.csv, among those above 0 that `harden` tries.
"""

from pathlib import Path

import torch
import torch.nn.functional as F

from cig_core.batches import Batches
from cig_core.data.gallery import scan
from cig_core.data.preprocessing import LinearResize
from cig_core.data.queries import read_queries
from cig_core.embeddings import Cache, embed
from cig_core.loading import load_model
from cig_core.spec import ModelSpec

SETS = {  # the gallery, K, and each size, in steps, that a weight is chosen for
    "shoes": ("gallery", 10, (8, 4)),
    "photos": ("gallery", 10, (1,)),
    "grocery": ("dataset/iconic-images-and-descriptions", 5, (2,)),
}
TEXT_WEIGHT, WEIGHTS, SIZES = 2, (0.05, 0.1, 0.2, 0.4, 0.8), (0, 1, 2, 4, 8)


def certified(model, file, gallery, vectors, looks, k):
    """(weights, sizes): the share of the file's queries whose target stays in the top K."""
    queries, resize = read_queries(file, gallery).queries, LinearResize(model.preprocessing, 32)
    texts = TEXT_WEIGHT * F.normalize(model.encoder.text_tower().embed([query.texts[0] for query in queries]))
    weights, kept = torch.tensor(WEIGHTS)[:, None, None] / (2 * looks.var(dim=0, correction=0).sum()), []
    for query, text in zip(queries, texts, strict=True):
        x, (target,) = resize(query.reference.load()), query.targets
        c = 2 * (looks[target] - looks)
        distances = (looks - thumbnail(x)).square().sum(dim=1)
        down, up = (torch.stack([thumbnail(room.clamp(max=s / 255)) for s in SIZES]) for room in (x, 1 - x))
        by_looks = distances - distances[target] - down @ c.relu().T - up @ (-c).relu().T
        passing = (vectors[target] - vectors) @ text + weights * by_looks <= 0
        passing[..., [target, *query.excluded]] = False
        kept.append(passing.sum(dim=2) < k)
    return torch.stack(kept).float().mean(dim=0)


def thumbnail(x):
    return F.avg_pool2d(x, 2).flatten()


@torch.no_grad()
def main():
    model = load_model(ModelSpec(model="ViT-B-32", composer="sum"))
    for name, (pictures, k, sizes) in SETS.items():
        folder = Path("examples", name)
        gallery = scan(folder / pictures)
        files = [picture.digest() for picture in gallery.pictures]
        vectors = embed(model, gallery.pictures, files, Batches(32), Cache(model, "float32")).vectors
        looks = torch.stack([thumbnail(LinearResize(model.preprocessing, 32)(p.load())) for p in gallery.pictures])
        tuning = certified(model, folder / "tuning.csv", gallery, vectors, looks, k)
        reported = certified(model, folder / "queries.csv", gallery, vectors, looks, k)
        for steps in sizes:
            best = int(tuning[:, SIZES.index(steps)].argmax())
            shares = " / ".join(f"{each:.1%}" for each in reported[best])
            print(f"{name}, weight {WEIGHTS[best]} for {steps} steps, at {SIZES} steps: {shares}")


if __name__ == "__main__":
    main()
