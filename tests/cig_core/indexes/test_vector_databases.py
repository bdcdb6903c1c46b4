"""Vector databases: their exports as parquet, and the examples that audit their live search."""

import csv
import json
import uuid
from contextlib import closing

import numpy as np
import open_clip
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from cig_core.demo import FILES
from cig_core.errors import InputError
from cig_core.indexes import TableChoice
from cig_core.indexes.files import read_index
from tests.support.world import ROOT, radii, results

IDS = ["007", "b/é.png", "c"]
ROWS = [[1.0, 0.0], [0.5, -0.25], [0.0, 2.0]]
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(ROWS, np.float32))


def exported(tmp_path, columns, name="items.parquet"):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table(columns), tmp_path / name, row_group_size=2)
    return tmp_path / name


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"id": IDS, "vector": pa.array(ROWS, pa.list_(pa.float32(), 2)), "tags": [["a"], [], []]}, {}),
        ({"values": ROWS, "metadata": [{"a": 1.0}] * 3, "ID": pa.array(IDS).dictionary_encode()}, {}),
        ({"sku": IDS, "embedding": pa.array(ROWS).cast(pa.large_list(pa.float16()))}, {}),
        ({"embedding": TENSORS, "__index_level_0__": IDS}, {}),
        (
            {"id": [1, 2, 3], "file": IDS, "box": [[0.0]] * 3, "clip": ROWS},
            {"id_column": "file", "vector_column": "clip"},
        ),
        ({"id": IDS, "embedding": [json.dumps(row) for row in ROWS]}, {"vector_column": "embedding"}),
    ],
)
def test_each_id_keeps_its_vector(tmp_path, columns, named):
    index = read_index([exported(tmp_path, columns)], choice=TableChoice(**named))
    assert (index.ids, index.vectors.tolist(), index.searcher) == (IDS, ROWS, None)


def test_ids_may_be_uuids_or_lie_in_another_file(tmp_path):
    names = [uuid.UUID(int=number) for number in range(3)]
    file = exported(tmp_path, {"id": pa.array([name.bytes for name in names], pa.uuid()), "vector": ROWS})
    assert read_index([file]).ids == [str(name) for name in names]
    (tmp_path / "ids.txt").write_text("\n".join(IDS), encoding="utf-8")
    assert read_index([exported(tmp_path, {"vector": ROWS})], [tmp_path / "ids.txt"]).ids == IDS


def test_a_folder_of_parts_is_one_table_whose_changes_are_seen(tmp_path):
    exported(tmp_path, {"id": IDS[:2], "vector": ROWS[:2]}, "export/part-0.parquet")
    (tmp_path / "export" / "_SUCCESS").touch()
    index = read_index([tmp_path / "export"])
    assert index.refreshed() is index
    exported(tmp_path, {"vector": ROWS[2:], "id": IDS[2:]}, "export/part-1.parquet")
    assert (index.refreshed().ids, index.refreshed().vectors.tolist()) == (IDS, ROWS)


@pytest.mark.parametrize(
    ("columns", "named", "message"),
    [
        ({"id": IDS, "a": ROWS, "b": ROWS}, {}, "2 columns of vectors; give --index-vector-column, one of a, b"),
        ({"id": IDS, "a": ["x"] * 3}, {}, "0 columns of vectors"),
        ({"id": IDS, "a": ROWS}, {"vector_column": "b"}, 'no column "b"; it has id, a'),
        ({"id": IDS, "a": ROWS}, {"vector_column": "id"}, 'row 1: "id" holds no vector'),
        ({"id": IDS, "a": [ROWS[0], None, ROWS[2]]}, {}, 'row 2: "a" holds no vector'),
        ({"id": IDS, "a": [*ROWS[:2], [1.0, None]]}, {}, 'row 3: "a" holds no vector'),
        ({"id": IDS, "a": [*ROWS[:2], [1.0]]}, {}, "row 3: has dimension 1, but row 1 has 2"),
        ({"id": ["a", None, "c"], "a": ROWS}, {}, "entry 2 is 'None'"),
        ({"id": ["a", "b", "a"], "a": ROWS}, {}, '"a" is there 2 times'),
        ({"sku": IDS, "title": IDS, "a": ROWS}, {}, "name one with --index-id-column"),
        ({"a": ROWS}, {}, "has no column of ids; give --ids"),
        (pa.table({"id": IDS, "a": ROWS}).slice(0, 0), {}, "has no rows"),
    ],
)
def test_an_export_that_is_unclear_or_broken_names_the_cause(tmp_path, columns, named, message):
    with pytest.raises(InputError, match=message):
        read_index([exported(tmp_path, columns)], choice=TableChoice(**named))


@pytest.fixture(scope="module")
def shop():
    """The demo's items and one query, embedded by open_clip alone: ids, vectors, the query's row and its ranking."""
    name = f"local-dir:{FILES / 'clip'}"
    model, _, prepare = open_clip.create_model_and_transforms(name)
    with (FILES / "queries.csv").open() as file:
        query = next(csv.DictReader(file))
    paths = sorted((FILES / "gallery").iterdir())
    with torch.no_grad():
        vectors = model.eval().encode_image(torch.stack([prepare(Image.open(path)) for path in paths]), normalize=True)
        text = model.encode_text(open_clip.get_tokenizer(name)([query["text"]]), normalize=True)[0]
    own = [path.stem for path in paths].index(query["reference"].removesuffix(".png"))
    order = (vectors @ (vectors[own] + text)).argsort(descending=True).tolist()
    return [path.name for path in paths], vectors.tolist(), query, [paths[row].name for row in order if row != own]


@pytest.fixture
def first_results(cli, tmp_path, monkeypatch, shop):
    """Audits the query with no target, and gives the plain retriever's first results."""
    monkeypatch.setenv("CLIP_MODEL", f"local-dir:{FILES / 'clip'}")
    (tmp_path / "query.json").write_text(json.dumps([{key: shop[2][key] for key in ("reference", "text")}]))

    def audit(*flags):
        inputs = ["--gallery", FILES / "gallery", "--queries", tmp_path / "query.json", "--out", tmp_path / "run"]
        ran = cli("run --sigma 0.01 --n 100 --k 5 --attack none", inputs, *flags)
        assert ran.code == 0, ran.err
        found = results(tmp_path / "run")
        assert max(radii(found)) > 0
        return next(row["top"] for row in found["rankings"] if row["retriever"] == "plain")[:3]

    return audit


def test_lancedbs_live_search_and_its_export(first_results, shop, tmp_path, monkeypatch):
    import lancedb

    ids, vectors, _, ranking = shop
    rows = [{"id": name, "vector": vector} for name, vector in zip(ids, vectors, strict=True)]
    table = lancedb.connect(tmp_path / "shop").create_table("items", rows)
    table.delete(f"id = '{ranking[0]}'")  # only the database knows
    monkeypatch.setenv("LANCEDB_URI", str(tmp_path / "shop"))
    assert first_results(f"--deployed served --retriever {ROOT}/examples/lancedb_search.py:Search") == ranking[1:4]
    (tmp_path / "run").rename(tmp_path / "live")
    export = exported(tmp_path, table.to_arrow())
    assert first_results("--model demo --index-vector-column vector --index", export) == ranking[1:4]


def test_qdrants_live_search(first_results, shop, tmp_path, monkeypatch):
    from qdrant_client import QdrantClient, models

    ids, vectors, _, ranking = shop
    with closing(QdrantClient(path=str(tmp_path / "shop"))) as client:
        client.create_collection("items", models.VectorParams(size=len(vectors[0]), distance=models.Distance.COSINE))
        client.upload_collection("items", vectors, [{"path": name} for name in ids], ids=range(len(ids)))
        client.delete("items", [ids.index(ranking[0])])  # only the database knows
    monkeypatch.setenv("QDRANT_PATH", str(tmp_path / "shop"))
    assert first_results(f"--deployed served --retriever {ROOT}/examples/qdrant_search.py:Search") == ranking[1:4]
