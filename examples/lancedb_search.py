"""Audits the live search of a LanceDB table, with whatever index and search settings it has.

    export LANCEDB_URI=shop.lancedb LANCEDB_TABLE=items
    cig-audit run --retriever examples/lancedb_search.py:Search --gallery DIR --queries FILE --deployed served --out RUN

The table needs the columns `vector` and `id`, which is a picture's path in the gallery. Make `search` do what your
service does: the same query vector, distance, filter and number of probes.
"""

import os

import lancedb
from own_retriever import make
from torch import Tensor, no_grad
from torch.nn.functional import normalize


class Search:
    def __init__(self) -> None:
        self.model = make()
        self.image_size = self.model.image_size
        self.table = lancedb.connect(os.environ["LANCEDB_URI"]).open_table(os.environ.get("LANCEDB_TABLE", "items"))
        self.fingerprint = self.table.version  # so that a run does not resume on a table that has changed

    @no_grad()
    def search(self, images: Tensor, text: str, k: int) -> list[list[str]]:
        vectors = normalize(self.model.embed_query(images, text)) + self.model.text_vector(text)
        return [self.nearest(vector, k) for vector in vectors.tolist()]

    def nearest(self, vector: list[float], k: int) -> list[str]:
        query = self.table.search(vector).distance_type("cosine").select(["id", "_distance"]).limit(k)
        return [row["id"] for row in query.to_list()]
