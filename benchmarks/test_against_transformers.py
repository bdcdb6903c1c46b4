"""`evaluate` on examples/grocery.toml, against transformers alone."""

import csv
import json
from statistics import fmean

import pytest

from cig_audit.evaluation import evaluate
from cig_audit.settings.plans import run_plan
from tests.support.siglip import top_5_by_transformers
from tests.support.world import ROOT


def test_the_top_5_of_every_grocery_query(benchmark, note, tmp_path):
    settings = run_plan(ROOT / "examples" / "grocery.toml", {"cache": False}).runs[0]
    gallery, queries = settings.data.gallery, settings.data.queries
    if not gallery.is_dir():
        pytest.skip("examples/grocery.toml says where to get its photos")
    rows = list(csv.DictReader(queries.read_text().splitlines()))
    theirs = top_5_by_transformers(gallery, queries.parent, rows, settings.retriever.text_weight)
    scores = benchmark.pedantic(evaluate, [settings, tmp_path], rounds=1)
    ours = {name: ids[:5] for name, ids in json.loads((tmp_path / "rankings.json").read_text()).items()}
    same = sum(ours[name] == ids for name, ids in theirs.items())
    recall = scores.values
    note(f"{same} of {len(rows)} top fives are equal. Recall@1 {recall['Recall@1']:.1%}, @5 {recall['Recall@5']:.1%}")
    assert ours == theirs
    for k in (1, 5):
        hits = [any(f"{name}.jpg" in theirs[row["id"]][:k] for name in row["target"].split("|")) for row in rows]
        assert recall[f"Recall@{k}"] == fmean(hits)
