"""How often the demo's pseudo-targets show what was asked for: `python -m recipes.demo.judge`."""

from statistics import fmean

import torch

from cig_core.data.gallery import scan
from cig_core.data.queries import read_queries
from cig_core.demo import FILES
from cig_core.loading import Parts
from cig_core.retriever import Request, unit
from cig_core.spec import ModelSpec
from recipes.demo.wardrobe import LOOKS, Outfit


@torch.no_grad()
def pseudo_target_accuracy() -> float:
    """The share of the demo's queries whose pseudo-target has the reference's garment and the requested change.

    The judge is the demo CLIP, which picks the best of the captions for all looks.
    """
    parts = Parts(ModelSpec(model="demo", composer="cig", device="cpu"))
    model, captions = parts.model(), unit(parts.encoder.encode_text([f"a photo of a {look.words}" for look in LOOKS]))
    verdicts = []
    for query in read_queries(FILES / "queries.csv", scan(FILES / "gallery")).queries:
        picture = model.bind(Request(query.texts, model.preprocess(query.reference.load()))).pseudo_target
        assert picture is not None
        seen = LOOKS[int((captions @ model.embed_gallery(picture[None])[0]).argmax())]
        reference = Outfit(*query.reference.path.stem.split("-"))
        verdicts.append(seen.garment == reference.garment and query.texts[0].removeprefix("is ") in seen)
    return fmean(verdicts)


if __name__ == "__main__":
    print(f"{pseudo_target_accuracy():.1%}")
