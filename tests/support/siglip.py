"""The published SigLIP, searched by transformers alone."""

from functools import cache

import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from cig_core.registry import ModelFiles

SIGLIP = "google/siglip-base-patch16-224"


def stock_siglip():
    if not ModelFiles(SIGLIP).has("model.safetensors"):
        pytest.skip(f"the hub refused {SIGLIP}")
    return transformers.AutoModel.from_pretrained(SIGLIP).requires_grad_(False)


def top_5_by_transformers(gallery, photos, rows, text_weight):
    """Each query's ids, best first. `rows` are those of a queries file in the folder `photos`."""
    model, processor = stock_siglip(), transformers.AutoProcessor.from_pretrained(SIGLIP)

    @cache
    def image(file):
        inputs = processor(images=Image.open(file).convert("RGB"), return_tensors="pt")
        return normalize(model.get_image_features(**inputs).pooler_output)[0]

    @cache
    def text(words):
        inputs = processor(text=[words], padding="max_length", return_tensors="pt")
        return normalize(model.get_text_features(**inputs).pooler_output)[0]

    files = sorted(gallery.rglob("*.jpg"))
    ids = [file.relative_to(gallery).as_posix() for file in files]
    vectors = torch.stack([image(file) for file in files])
    queries = {row["id"]: image(photos / row["reference"]) + text_weight * text(row["text"]) for row in rows}
    return {name: [ids[row] for row in (vectors @ query).topk(5).indices] for name, query in queries.items()}
