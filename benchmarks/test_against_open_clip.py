"""`evaluate` on examples/shoes.toml, against open_clip alone."""

import csv
import json

import open_clip
import pytest
import torch
from PIL import Image

from cig_audit.evaluation import evaluate
from cig_audit.settings.plans import run_plan
from tests.support.world import ROOT


@torch.no_grad()
def top_10_by_open_clip(files, rows, text_weight):
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    batches = (torch.stack([preprocess(Image.open(f)) for f in files[i : i + 16]]) for i in range(0, len(files), 16))
    gallery = torch.cat([model.eval().encode_image(batch, normalize=True) for batch in batches])
    texts = model.encode_text(open_clip.tokenize([row["text"] for row in rows]), normalize=True)
    stems = [file.stem for file in files]
    references = [stems.index(row["reference"]) for row in rows]
    scores = (gallery[references] + text_weight * texts) @ gallery.T
    scores[range(len(rows)), references] = -torch.inf
    return {row["id"]: [files[i].name for i in best] for row, best in zip(rows, scores.topk(10).indices, strict=True)}


def test_the_top_10_of_every_shoes_query(benchmark, note, tmp_path):
    settings = run_plan(ROOT / "examples" / "shoes.toml", {}).runs[0]
    if not settings.data.gallery.is_dir():
        pytest.skip("examples/shoes.toml says where to get its pictures")
    rows = list(csv.DictReader(settings.data.queries.read_text().splitlines()))
    theirs = top_10_by_open_clip(sorted(settings.data.gallery.iterdir()), rows, settings.retriever.text_weight)
    scores = benchmark.pedantic(evaluate, [settings, tmp_path], rounds=1)
    ours = {name: ids[:10] for name, ids in json.loads((tmp_path / "rankings.json").read_text()).items()}
    same = sum(ours[name] == ids for name, ids in theirs.items())
    note(f"{same} of {len(rows)} top tens are equal. Recall@10 {scores.values['Recall@10']:.1%}")
    assert ours == theirs
