"""A user's own index in place of embedding the gallery."""

import faiss
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

import cig_audit
from cig_audit.store import read_run
from cig_core.data.preprocessing import to_tensor
from cig_core.indexes.postgres import PostgresSearch
from tests.support import toys
from tests.support.world import TOYS, radii, select

NAMES = [f"item-{i:02}" for i in reversed(range(12))]
LINEAR = ["--retriever", f"{TOYS}:linear"]


@pytest.fixture
def vectors(world):
    files = sorted(world.gallery.iterdir(), reverse=True)
    (world.root / "ids.txt").write_text("".join(f"{file.stem}\r\n" for file in files))
    embedded = toys.Linear().embed_gallery(torch.stack([to_tensor(Image.open(file)) for file in files]))
    return torch.nn.functional.normalize(embedded).numpy()


def stored(world, vectors, kind, metric=faiss.METRIC_INNER_PRODUCT):
    path = world.root / f"index.{kind if kind in ('npy', 'safetensors') else 'faiss'}"
    if kind == "npy":
        np.save(path, vectors)
    elif kind == "safetensors":
        save_file({"vectors": vectors}, path)
    else:
        index = faiss.index_factory(vectors.shape[1], kind, metric)
        index.train(vectors)
        index.add_with_ids(vectors, 100 + np.arange(12)) if "IDMap" in kind else index.add(vectors)
        faiss.write_index(index, str(path))
    return ["--index", path, "--ids", world.root / "ids.txt"]


@pytest.mark.parametrize("kind", ["npy", "safetensors", "Flat", "IDMap,Flat", "HNSW4,Flat", "SQ8"])
def test_an_index_gives_the_same_certificates(audit, world, vectors, kind):
    indexed, embedded = audit(stored(world, vectors, kind)), audit(out="embedded")
    for method in ("quantile", "vote"):
        assert radii(indexed, method=method) == pytest.approx(radii(embedded, method=method), abs=1e-5)
    is_exact = kind != "SQ8"  # served is certified from the index's own ranks
    assert (radii(indexed) == pytest.approx(radii(embedded), abs=1e-5)) == is_exact


def test_an_index_needs_no_images(audit, cli, world, vectors):
    assert cli("run", world.flags()[2:], stored(world, vectors, "Flat", faiss.METRIC_L2)).code == 0
    assert radii(world.results()) == pytest.approx(radii(audit(out="embedded")), abs=1e-5)
    assert "only compressed vectors" in cli("run", world.flags(out="other")[2:], stored(world, vectors, "SQ8")).err


def test_an_approximate_index_is_compared_with_exact_search(audit, world, vectors):
    content = audit(stored(world, vectors, "IVF6,Flat"), "--k 1 --k 12")  # it looks in one list of six
    assert [row["index_agrees"]["12"] for row in select(content["rankings"], retriever="plain")] == [False] * 4
    assert "Agrees with exact search" in (world.root / "run" / "report.html").read_text()
    content = audit(stored(world, vectors, "IVF1,Flat"), "--k 12", out="whole")
    assert all(row["index_agrees"]["12"] for row in select(content["rankings"], retriever="plain"))


@pytest.mark.parametrize("kind", ["Flat", "IVF6,Flat", "HNSW2,Flat"])
def test_every_plain_figure_comes_from_the_search_that_users_get(audit, cli, world, vectors, kind):
    """Each query wants the item that exact search puts second. FAISS itself says which of them are found."""
    flags = stored(world, vectors, kind)
    index = faiss.read_index(str(flags[1]))
    references = torch.stack([to_tensor(Image.open(world.root / f"ref-{i}.png")) for i in range(12)])
    asked = torch.nn.functional.normalize(toys.Linear().embed_gallery(references)).numpy()
    second = np.argsort(-asked @ vectors.T)[:, 1]
    world.ask(*(f"q{i},ref-{i}.png,,{NAMES[row]}" for i, row in enumerate(second)))
    lists = index.search(asked, 6)[1][:, :5]
    found = {f"q{i}" for i, row in enumerate(second) if row in lists[i]}
    assert len(found) == 12 if kind == "Flat" else kind != "IVF6,Flat" or len(found) < 9

    tiny = "--attack pgd --attack-steps 1 --attack-radius 1e-5 --attack-linf 1e-3"
    content = audit(flags, "--k 5 --no-certify", tiny)
    assert {row["query"] for row in content["rankings"] if (row["rank"] or 9) <= 5} == found
    assert {row["query"] for row in content["attacks"] if row["outcome"] == "held"} == found
    assert f": {len(found)} of 12 " in cli("gate", world.root / "run", "--min-clean-recall 1").out
    data = {"gallery": world.gallery, "index": flags[1], "ids": flags[3], "retriever": LINEAR[1]}
    assert cig_audit.evaluate(queries=world.queries, **data)["Recall@5 hits"] == len(found)
    shown = cli("search", flags, LINEAR, "--reference", world.root / "ref-0.png", "--top 5 --json").json()
    assert [row["id"] for row in shown] == [NAMES[row] for row in lists[0] if row >= 0]


@pytest.mark.parametrize(
    ("change", "kind", "metric", "message"),
    [
        (lambda v: v[::-1].copy(), "npy", None, "disagrees with the model"),
        (lambda v: v[:11], "npy", None, "12 ids, but the index has 11"),
        (lambda v: v[:, :5].copy(), "npy", None, "dimension 5"),
        (lambda v: v[0], "npy", None, "one (items, d) array"),
        (lambda v: v * np.float32("nan"), "npy", None, "NaN"),
        (lambda v: 2 * v, "Flat", faiss.METRIC_INNER_PRODUCT, "assume cosine"),
        (lambda v: v, "Flat", faiss.METRIC_L1, "assume cosine"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(cli, world, vectors, change, kind, metric, message):
    ran = cli("run", world.flags(), stored(world, change(vectors), kind, metric))
    assert (ran.code, message in ran.err) == (2, True), ran.err


def shard(world, name, vectors, ids):
    np.save(world.root / f"{name}.npy", vectors)
    (world.root / f"{name}.txt").write_text("\n".join(ids))
    return ["--index", world.root / f"{name}.npy", "--ids", world.root / f"{name}.txt"]


def test_a_rival_in_an_earlier_shard_counts(cli, world, vectors):
    world.ask("q,ref-11.png,text,item-00")  # item-11, which is in the first shard, wins
    flags = [*shard(world, "a", vectors[:11], NAMES[:11]), *shard(world, "b", vectors[11:], NAMES[11:])]
    assert cli("run --k 1", world.flags()[2:], flags, raw=True).code == 0
    assert set(radii(world.results())) == {0}
    assert world.results()["settings"]["index"] == ["a.npy", "b.npy"]


def test_each_shard_is_checked_against_its_ids(cli, world, vectors):
    flags = [*shard(world, "a", vectors[:10], NAMES[:10]), *shard(world, "b", vectors[10:], NAMES[:9:-1])]
    assert "disagrees with the model" in search(cli, world, flags).err


def search(cli, world, *flags):
    return cli("search --json --top 12 --reference", world.root / "ref-3.png", world.flags()[:2], LINEAR, *flags)


@pytest.mark.parametrize("prefix", ["{root}/gallery/", "gallery/", "./data/gallery/", "D:\\export\\photos\\"])
def test_ids_may_include_the_gallerys_folder(cli, world, vectors, prefix):
    ids = [f"{prefix.format(root=world.root)}{name}.png" for name in NAMES]
    flags = shard(world, "a", vectors, ids)
    assert search(cli, world, flags).json()[0]["id"] == ids[8]
    assert cli("evaluate --json", world.flags()[:4], LINEAR, flags).json()["Recall@1"] == 1


def test_another_folders_ids_are_not_matched(cli, world, vectors):
    assert "has no image" in search(cli, world, shard(world, "a", vectors, [f"other/{name}" for name in NAMES])).err


def test_images_that_the_index_lacks_are_named(cli, world, vectors):
    ran = cli("evaluate", world.flags()[:4], LINEAR, shard(world, "a", vectors[2:], NAMES[2:]))
    assert "not searched: item-10.png, item-11.png" in ran.err


def test_an_order_that_the_index_has_forgotten_must_be_confirmed(cli, world, vectors):
    index = faiss.index_factory(vectors.shape[1], "IVF1,Flat")
    index.train(vectors)
    flags = ["--index", world.root / "index.faiss", "--ids", world.root / "ids.txt"]
    for labels, code in ((100 + np.arange(12), 0), (100 + np.array([*range(10), 11, 10]), 2)):
        index.reset()
        index.add_with_ids(vectors, labels)
        faiss.write_index(index, str(flags[1]))
        assert search(cli, world, flags).code == code
    assert "JSON from label to id" in cli("evaluate", world.flags()[2:4], LINEAR, flags).err


@pytest.mark.parametrize("kind", ["IVF1,PQ4x3np", "IVF2,RaBitQ", "SQfp16", "SQ4"])
def test_a_compressed_index_is_judged_by_its_own_coarseness(cli, world, vectors, kind):
    assert search(cli, world, stored(world, vectors, kind)).json()[0]["id"] == "item-03"
    assert "disagrees with the model" in search(cli, world, stored(world, np.roll(vectors, 1, axis=0), kind)).err


def test_what_compression_does_not_explain_is_refused(cli, world, vectors):
    stretched = vectors * np.linspace(0.5, 1.5, 12, dtype=np.float32)[:, None]
    assert "not of unit length (0.5 to 1.5" in search(cli, world, stored(world, stretched, "SQfp16")).err
    assert "disagrees with the model" in search(cli, world, stored(world, vectors[[1, 0, *range(2, 12)]], "SQ8")).err


def test_the_background_of_an_index_is_found_and_reaches_every_picture(cli, world, vectors):
    for path in (world.gallery / "item-03.png", world.root / "ref-3.png"):
        image = Image.open(path)
        image.putalpha(0)
        image.save(path)
    flags = stored(world, vectors, "npy")
    assert "give --background none" in search(cli, world, flags).err
    assert search(cli, world, flags, "--background none").json()[0]["id"] == "item-03"
    without_images = ["evaluate", "--json", *world.flags()[2:4], *LINEAR, *flags]
    assert "ref-3.png, and are read with --background white" in cli(without_images).err
    assert cli(without_images, "--background none").json()["Recall@1"] == 1
    for background in ("white", "none"):  # the second must not be given the first's vector from the cache
        assert search(cli, world, "--background", background).json()[0]["id"] == "item-03.png"


def test_a_run_searches_through_postgresql(cli, audit, world, vectors, database):
    database.fill(NAMES, vectors, "hnsw (embedding vector_cosine_ops)")
    flags = ["--index", database.address, "--index-parameter", "hnsw.ef_search=20"]
    content = audit(flags)
    assert radii(content) == pytest.approx(radii(audit(out="embedded")), abs=1e-5)
    assert "hnsw.ef_search=20" in content["provenance"]["serving_index"]
    assert read_run(world.root / "run").local["index"] == database.address
    assert "index_parameter was" in cli("run", world.flags(), flags[:2]).err
    database.execute("REINDEX TABLE items")
    assert "the index changed" in cli("run", world.flags(), flags).err


def test_a_database_that_goes_down_in_mid_run_leaves_a_run_to_resume(cli, audit, world, vectors, database, monkeypatch):
    database.fill(NAMES, vectors)
    search_as_usual = PostgresSearch.search

    def stop_first(self, queries, depth):
        monkeypatch.setattr(PostgresSearch, "search", search_as_usual)
        database.server.stop()
        try:
            return search_as_usual(self, queries, depth)
        finally:
            database.server.start()

    monkeypatch.setattr(PostgresSearch, "search", stop_first)
    ran = cli("run", world.flags(), ["--index", database.address])
    assert (ran.code, "the database did not answer" in ran.err, "Traceback" in ran.err) == (3, True, False), ran.err
    assert max(radii(audit(["--index", database.address]), method="served")) > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--index postgresql://ann:swordfish@/shop", "PGPASSWORD"),
        ("--index postgres:///shop?password=swordfish", "PGPASSWORD"),
        ("--index postgresql:///shop --ids ids.txt", "no --ids"),
        ("--index a.npy --index-table items", "need --index postgresql"),
        ("--index a.faiss --index-parameter nprobe", "NAME=VALUE"),
        ("--index a.faiss --index-parameter nprobe=1 --index-parameter nprobe=2", "a name of its own"),
        ("--background whit", "not a colour"),
    ],
)
def test_settings_that_do_not_fit_together(cli, world, flags, message):
    ran = cli("run", world.flags(), flags)
    assert (ran.code, message in ran.err, "swordfish" in ran.err) == (2, True, False), ran.err
