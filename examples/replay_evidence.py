"""Replays every win of a run from its evidence, by other means than those that found it.

    python examples/replay_evidence.py runs/attacked

A win against the plain retriever goes through `cig-audit search`, and through transformers alone. One against a
hardened service is sent to it as real requests, and goes through a few lines that join its student to transformers.
The run must be of a transformers model with both towers and the sum composer, such as examples/grocery.toml. The exit
code is 1 if some win does not replay.
"""

import io
import json
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

import cig_audit
from cig_audit.cli import main
from cig_core.loading import load_model
from cig_core.students import Student, load_student

PLANTED = "planted"
REQUESTS = 3


@dataclass(frozen=True)
class Replay:
    """A query as the attacker left it, and what they were after."""

    reference: Path
    text: str
    planted: tuple[Path, ...]
    wanted: frozenset[str]  # the ids that they evict, or the one that they promote
    evicts: bool
    k: int

    def wins(self, ids: list[str]) -> bool:
        top = {PLANTED if name.startswith(PLANTED) else name for name in ids[: self.k]}
        return self.wanted.isdisjoint(top) == self.evicts

    def mostly_wins(self, search: Callable[["Replay"], list[str]]) -> bool:
        return 2 * sum(self.wins(search(self)) for _ in range(REQUESTS)) > REQUESTS


class Replayer:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        self.settings = self.results["settings"]
        self.gallery = Path(self.settings["gallery"])
        self.embed_file = cache(self._embed_file)
        self.embed_text = cache(self._embed_text)
        self.served = cache(lambda k: cig_audit.ServedRetriever(folder, k=k))

    def verdicts(self) -> Iterator[tuple[dict[str, Any], str, bool]]:
        """For each win and each way that can replay it: the attack, the way, and whether it won again."""
        for attack in (each for each in self.results["attacks"] if each["outcome"] == "broken"):
            for replay in self._replays(attack):
                uploadable = replay.reference.suffix != ".npy"
                if attack["retriever"] == "plain":
                    yield attack, "transformers", replay.wins(self.by_transformers(replay))
                    if uploadable:
                        yield attack, "cig-audit search", replay.wins(self.by_search(replay))
                elif attack["retriever"] == "served" and self.settings["hardened"]:
                    yield attack, "the student and transformers", replay.mostly_wins(self.by_student)
                    if uploadable and not replay.planted:  # the service refuses a changed gallery
                        yield attack, "real requests", replay.mostly_wins(self.by_request)

    def _replays(self, attack: dict[str, Any]) -> Iterator[Replay]:
        query = next(each for each in self.results["queries"] if each["id"] == attack["query"])
        reference, planted = Path(self.settings["queries"]).parent / query["reference"], ()
        if attack["threat"] == "gallery":
            planted = (self.folder / attack["file"],) * attack["planted"]
        elif attack["threat"] != "text":
            reference = self.folder / attack["file"]
        promoted = [name for name in attack["top_after"] if name.startswith(str(self.settings["promote"]))]
        wanted = {"evict": query["targets"], "promote": promoted, "hub": [PLANTED]}[attack["goal"]]
        rest = (attack["text"] or query["text"], planted, frozenset(wanted), attack["goal"] == "evict", attack["k"])
        yield Replay(reference, *rest)
        if attack["threat"] == "upload" and attack["variant"] == "jpeg":
            again = self.scratch / f"{reference.stem}.jpg"
            Image.open(reference).save(again, quality=75)
            yield Replay(again, *rest)

    def by_search(self, replay: Replay) -> list[str]:
        gallery = self.gallery
        if replay.planted:
            shutil.rmtree(gallery := self.scratch / "gallery", ignore_errors=True)
            shutil.copytree(self.gallery, gallery)
            for number, file in enumerate(replay.planted):
                shutil.copy(file, gallery / f"{PLANTED}-{number}.png")
        flags = {key: self.settings[key] for key in ("model", "text_weight", "precision")}
        flags |= {"gallery": gallery, "reference": replay.reference, "text": replay.text, "top": replay.k}
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            main(["search", "--json", *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())])
        return [row["id"] for row in json.loads(printed.getvalue())]

    def by_request(self, replay: Replay) -> list[str]:
        return list(self.served(replay.k).search(replay.reference, replay.text))

    def by_transformers(self, replay: Replay) -> list[str]:
        """In float32, with none of cig-audit's code."""
        return self._ranked(self.embed_file(replay.reference), replay)

    def by_student(self, replay: Replay) -> list[str]:
        """One request. Of cig-audit's code it uses only the student's network."""
        size, copies = self.student.size, self.settings["serve_samples"]
        if replay.reference.suffix == ".npy":
            pixels = np.load(replay.reference)
        else:
            small = Image.open(replay.reference).convert("RGB").resize((size, size), Image.Resampling.BOX)
            pixels = np.asarray(small, dtype=np.float32).transpose(2, 0, 1) / 255
        assert self.student.sigma is not None, "this replays the vote, not an mlp student"
        noisy = torch.from_numpy(pixels) + self.student.sigma * torch.randn(copies, 3, size, size)
        depth = self.settings["serve_votes"] or (replay.k + 1) // 2
        lists = (self._ranked(embedding, replay)[:depth] for embedding in normalize(self.student(noisy)))
        return [name for name, _ in Counter(name for names in lists for name in names).most_common()]

    def _ranked(self, embedding: torch.Tensor, replay: Replay) -> list[str]:
        files = self.gallery_files | {f"{PLANTED}-{number}": file for number, file in enumerate(replay.planted)}
        query = embedding + self.settings["text_weight"] * self.embed_text(replay.text)
        return sorted(files, key=lambda name: -float(self.embed_file(files[name]) @ query))

    @cached_property
    def gallery_files(self) -> dict[str, Path]:
        return {file.relative_to(self.gallery).as_posix(): file for file in self.gallery.rglob("*.jpg")}

    @cached_property
    def student(self) -> Student:
        return load_student(Path(self.settings["hardened"]), torch.device("cpu"))

    @cached_property
    def model(self) -> Any:
        return transformers.AutoModel.from_pretrained(self.settings["model"]).requires_grad_(False)

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.settings["model"])

    def _embed_file(self, file: Path) -> torch.Tensor:
        if file.suffix == ".npy":  # the model's input itself, on the [0, 1] scale
            as_it_is = {"do_resize": False, "do_rescale": False, "return_tensors": "pt"}
            inputs = self.processor.image_processor(torch.from_numpy(np.load(file)), **as_it_is)
        else:
            inputs = self.processor(images=Image.open(file).convert("RGB"), return_tensors="pt")
        return normalize(self.model.get_image_features(**inputs).pooler_output)[0]

    def _embed_text(self, text: str) -> torch.Tensor:
        inputs = self.processor(text=[text], padding="max_length", return_tensors="pt")
        return normalize(self.model.get_text_features(**inputs).pooler_output)[0]


def replay_all(folder: Path) -> bool:
    tried: Counter[tuple[str, str, str]] = Counter()
    won = tried.copy()
    # The command runs in this process, and keeps its model from one search to the next.
    with TemporaryDirectory() as scratch, patch("cig_audit.pipeline.models.load_model", cache(load_model)):
        for attack, way, wins in Replayer(folder, Path(scratch)).verdicts():
            tried[row := (attack["retriever"], attack["threat"], way)] += 1
            won[row] += wins
            if not wins:
                what = attack["file"] or attack["text"]
                print(f"Query {attack['query']}, {attack['threat']}, K = {attack['k']}: {what} lost by {way}")
    for row in sorted(tried):
        print(f"{', '.join(row)}: {won[row]} of {tried[row]} replay")
    return won == tried


if __name__ == "__main__":
    sys.exit(0 if replay_all(Path(sys.argv[1])) else 1)
