"""Embeds a folder of pictures with a transformers model, and makes a pgvector table of them with an HNSW index.

    python examples/fill_pgvector.py PICTURES postgresql://ann@localhost/shop --model google/siglip-base-patch16-224

It stands for a shop's own indexing script, so it uses nothing of cig-audit. A picture's id is its path in the folder.
"""

import argparse
from pathlib import Path

import psycopg
import torch
from pgvector.psycopg import register_vector
from PIL import Image, ImageOps
from psycopg import sql
from transformers import AutoImageProcessor, AutoModel

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}


@torch.inference_mode()
def embed(paths: list[Path], model_name: str) -> torch.Tensor:
    model, processor = AutoModel.from_pretrained(model_name), AutoImageProcessor.from_pretrained(model_name)
    vectors = []
    for path in paths:
        picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        vectors.append(model.get_image_features(**processor(picture, return_tensors="pt")).pooler_output[0])
    return torch.nn.functional.normalize(torch.stack(vectors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("database")
    parser.add_argument("--model", required=True)
    parser.add_argument("--table", default="items", help="it must not exist yet")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.pictures.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        parser.error(f"{arguments.pictures} holds no pictures")
    ids, table = [path.relative_to(arguments.pictures).as_posix() for path in paths], sql.Identifier(arguments.table)

    with psycopg.connect(arguments.database) as database:
        database.execute("CREATE EXTENSION IF NOT EXISTS vector")
        register_vector(database)
        vectors = embed(paths, arguments.model).numpy()
        create = sql.SQL("CREATE TABLE {} (id text PRIMARY KEY, embedding vector({}))")
        database.execute(create.format(table, vectors.shape[1]))
        insert = sql.SQL("INSERT INTO {} VALUES (%s, %s)").format(table)
        database.cursor().executemany(insert, zip(ids, vectors, strict=True))
        database.execute(sql.SQL("CREATE INDEX ON {} USING hnsw (embedding vector_cosine_ops)").format(table))
    print(f"{len(ids):,} pictures in {arguments.table}")


if __name__ == "__main__":
    main()
