"""Audits the live search of a Qdrant collection, with whatever index and search settings it has.

    export QDRANT_URL=http://localhost:6333 QDRANT_COLLECTION=items   # or QDRANT_PATH, for the embedded engine
    cig-audit run --retriever examples/qdrant_search.py:Search --gallery DIR --queries FILE --deployed served --out RUN

Each point's payload needs `path`, its picture's path in the gallery. Make `search` do what your service does: the same
query vector, filter and search parameters. A key is taken from QDRANT_API_KEY, and is never stored.
"""

import os

from own_retriever import make
from qdrant_client import QdrantClient
from qdrant_client.models import QueryRequest
from torch import Tensor, no_grad
from torch.nn.functional import normalize


class Search:
    def __init__(self) -> None:
        self.model = make()
        self.image_size = self.model.image_size
        self.collection = os.environ.get("QDRANT_COLLECTION", "items")
        if path := os.environ.get("QDRANT_PATH"):
            self.client = QdrantClient(path=path)
        else:
            self.client = QdrantClient(url=os.environ["QDRANT_URL"], api_key=os.environ.get("QDRANT_API_KEY"))

    @no_grad()
    def search(self, images: Tensor, text: str, k: int) -> list[list[str]]:
        vectors = normalize(self.model.embed_query(images, text)) + self.model.text_vector(text)
        requests = [QueryRequest(query=vector, limit=k, with_payload=["path"]) for vector in vectors.tolist()]
        answers = self.client.query_batch_points(self.collection, requests)
        return [[point.payload["path"] for point in answer.points] for answer in answers]
