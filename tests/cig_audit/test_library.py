"""The Python interface on objects that no file holds."""

import csv
import json
import sys
from types import ModuleType

import numpy as np
import pytest
from PIL import Image

import cig_audit
from tests.support.toys import Linear, WithText
from tests.support.world import TOYS

SMALL = {"n": 100, "k": 1, "attack": "none"}


@pytest.fixture
def objects(world):
    """The toy world, in memory."""
    with world.queries.open() as file:
        queries = [row | {"reference": Image.open(world.root / row["reference"])} for row in csv.DictReader(file)]
    gallery = {path.name: Image.open(path) for path in sorted(world.gallery.iterdir(), reverse=True)}
    return {"retriever": WithText(), "gallery": gallery, "queries": queries}


def test_objects_give_the_results_of_files_and_the_run_is_like_any_other(world, objects, cli):
    files = {"retriever": f"{TOYS}:with_text", "gallery": world.gallery, "queries": world.queries}
    of_files = cig_audit.results(cig_audit.run(SMALL | files, out=world.root / "files"))
    folder = cig_audit.run(SMALL | objects, out=world.root / "run")
    assert world.results()["certificates"] == of_files["certificates"]
    assert cig_audit.evaluate(**objects) == cig_audit.evaluate(**files)
    assert cli("report", folder).code == 0
    cig_audit.assert_gate(folder, method="quantile", radius=0.01, min_certified_recall=0.5)
    assert "4 of 4 queries were recomputed" in "".join(cig_audit.verify(folder, count=4, **objects))
    refused = cli("verify", folder)
    assert (refused.code, "python:WithText" in refused.err) == (2, True)
    with pytest.raises(ValueError, match="python:gallery was an object in Python; give it again"):
        cig_audit.verify(folder, retriever=objects["retriever"])


def test_an_object_is_served_when_it_is_given_again(world, objects):
    folder = cig_audit.run(
        SMALL | objects, gallery=world.gallery, deployed="served", sigma=0.05, out=world.root / "run"
    )
    picture = world.root / "ref-1.png"
    assert "item-01.png" in str(cig_audit.ServedRetriever(folder, retriever=WithText()).search(picture, "text 1"))
    assert cig_audit.SmoothedRetriever(folder, retriever=WithText).query_vector(picture).shape == (24,)
    with pytest.raises(ValueError, match="the weights changed"):
        cig_audit.ServedRetriever(folder, retriever=WithText(seed=1))


def test_a_run_resumes_with_the_same_objects_and_with_no_others(world, objects):
    class Interrupted(Linear):
        stop_at = "text 1"

        def embed_query(self, images, text):
            if text == self.stop_at and len(images) > 50:
                raise KeyboardInterrupt
            return self.embed_gallery(images)

    settings = SMALL | objects | {"retriever": Interrupted(), "out": world.root / "run"}
    with pytest.raises(KeyboardInterrupt):
        cig_audit.run(settings)
    assert 0 < len(world.results()["queries"]) < 4
    repainted = objects["gallery"] | {"item-11.png": Image.new("RGB", (8, 8), "red")}
    reworded = [row | {"text": "other"} for row in objects["queries"]]
    for what, change in [
        ("weights", {"retriever": Interrupted(seed=1)}),
        ("gallery", {"gallery": repainted}),
        ("queries", {"queries": reworded}),
    ]:
        with pytest.raises(ValueError, match=f"the {what} changed"):
            cig_audit.run(settings | change)
    settings["retriever"].stop_at = None
    assert cig_audit.results(cig_audit.run(settings))["complete"]


def test_a_notebook_s_factory_has_no_file_and_its_cell_may_run_again(world, objects, monkeypatch):
    cell = "from tests.support.toys import Linear\nclass Mine(Linear):\n  def embed_query(self, images, text):\n"
    cell += "    return {} * self.embed_gallery(images)\ndef factory(): return Mine()"

    def notebook(source):
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        exec(compile(source, f"<cell {len(source)}>", "exec"), vars(main))
        return main

    settings = SMALL | objects | {"out": world.root / "run", "subset": 1}
    main = notebook(cell.format(1))
    for retriever in ("__main__:factory", main.factory, main.Mine, notebook("\n\n" + cell.format(1)).Mine()):
        cig_audit.run(settings, retriever=retriever)
    with pytest.raises(ValueError, match="the weights changed"):
        cig_audit.run(settings, retriever=notebook(cell.format(2)).factory)


def test_pictures_and_ids_come_in_every_usual_form(world, monkeypatch):
    monkeypatch.chdir(world.gallery)
    paths = sorted(world.gallery.iterdir())
    gallery = {0: paths[0], 1: paths[1].read_bytes(), np.int64(2): paths[2].name, "../x": Image.open(paths[3])}
    gallery[paths[4].name] = Image.open(paths[4])  # its id is a file here too
    queries = [
        {"reference": world.root / "ref-0.png", "target": np.int64(0), "text": float("nan")},
        {"reference": (world.root / "ref-1.png").read_bytes(), "target": np.array([1, 2])},
        {"reference": gallery["../x"], "target": [0, 1, 2, paths[4].name]},
    ]
    assert cig_audit.evaluate(retriever=Linear, gallery=gallery, queries=queries, out=world.root)["Recall@1"] == 1
    assert "../x" not in json.loads((world.root / "rankings.json").read_text())["3"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gallery": {}}, "the gallery needs pictures"),
        ({"gallery": {1: b"", "1": b""}}, "differs as a text"),
        ({"gallery": {"a": np.zeros((8, 8, 3))}}, r"gallery\['a'\] is a ndarray; give a PIL image"),
        ({"gallery": {"a": b"no picture"}}, r"gallery\['a'\]: not a readable image"),
        ({"queries": []}, "no queries found"),
        ({"queries": ["item-00"]}, "entry 1: should be an object"),
        ({"queries": [{"reference": "item-00", "target": "item-99"}]}, 'entry 1: target "item-99" is not in the'),
        ({"queries": [{"reference": np.zeros((8, 8, 3))}]}, 'entry 1: "reference" is nested too deeply'),
        ({"retriever": object()}, "lacks image_size"),
        ({"retriever": lambda size: None}, "python:<lambda> failed: TypeError"),
        ({"ray": "local"}, "name it as file.py:factory"),
    ],
)
def test_a_wrong_object_is_named(world, objects, change, message):
    with pytest.raises(ValueError, match=message):
        cig_audit.run(SMALL | objects | change, out=world.root / "run")


def test_a_retriever_s_preprocess_gets_a_copy(world, objects):
    class Painting(WithText):
        def preprocess(self, image):
            pixels = np.asarray(image.resize((8, 8))).transpose(2, 0, 1) / np.float32(255)
            image.paste("black", (0, 0, 8, 8))
            return pixels

    runs = [
        cig_audit.run(SMALL | objects, retriever=each, out=world.root / each.__name__) for each in (Painting, WithText)
    ]
    painting, usual = ([row["radius"] for row in cig_audit.results(run)["certificates"]] for run in runs)
    assert painting == usual


def test_a_scanner_takes_objects_and_outlives_the_call(rng):
    gallery = {i: Image.fromarray(rng.integers(60, 196, (8, 8, 3), dtype=np.uint8)) for i in range(60)}
    scanner = cig_audit.Scanner(retriever=Linear(), gallery=gallery, queries=[{"reference": i} for i in range(5)])
    assert {item.id for item in scanner.scan_gallery().items} == {str(i) for i in gallery}
    assert not scanner.judge(Image.fromarray(rng.integers(60, 196, (8, 8, 3), dtype=np.uint8))).flagged
