"""`evaluate` on SigLIP and real photos, beside transformers alone. A benchmark does the same for all 96 queries."""

import csv
import json
import shutil

from tests.support.siglip import SIGLIP, top_5_by_transformers


def test_evaluate_ranks_as_transformers_alone(samples, cli, tmp_path):
    photos, gallery, queries = samples / "grocery", tmp_path / "gallery", tmp_path / "queries.csv"
    for product in ("Vegetables/Pepper", "Fruit/Lemon"):  # five pictures
        shutil.copytree(photos / "dataset" / "iconic-images-and-descriptions" / product, gallery / product)
    row = next(csv.DictReader((photos / "queries.csv").read_text().splitlines()))
    with queries.open("w") as file:
        csv.writer(file).writerows([row.keys(), (row | {"reference": photos / row["reference"]}).values()])
    expected = top_5_by_transformers(gallery, photos, [row], text_weight=2)
    ran = cli(f"evaluate --model {SIGLIP} --text-weight 2 --gallery", gallery, "--queries", queries, "--out", tmp_path)
    assert ran.code == 0, ran.err
    assert json.loads((tmp_path / "rankings.json").read_text()) == expected
