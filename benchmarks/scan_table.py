"""The figures of docs/scanning.md, with CLIP ViT-B/32 and the sum composer.

    python -m benchmarks.scan_table SHOES GROCERY OUT [STUDENT]

The attacker has Shoes' tuning.csv. The scan probes with the even rows of queries.csv, and reach is measured on the odd
rows, which neither has seen. Pictures that are in OUT already are not made again.
"""

import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks import evading_the_scan
from benchmarks.planted_pictures import BUDGETS, GRADIENTS, Attacker
from cig_audit import Scanner
from cig_audit.scan import scanner as scanning
from cig_core.data.gallery import scan
from cig_core.data.queries import read_queries
from cig_core.loading import load_model

PAGE, HONEST_UPLOADS = 10, 200


class Reach:
    """The share of held-out queries for which a vector comes into the top 10."""

    def __init__(self, attacker, queries):
        self.vectors, scores = attacker.scores(queries)
        self.bars = scores.topk(PAGE).values[:, -1]
        self.of_gallery = (scores >= self.bars[:, None]).float().mean(dim=0)

    def __call__(self, vectors):
        return (vectors @ self.vectors.T > self.bars).float().mean(dim=1)


def linked(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    return folder


def flagged(found):
    return {item.id for item in found.flagged}


def by_first_places(scanner, uploads):
    """The baseline: more first places than 99% of the gallery has."""
    places = scanner.vector_signals.first_places.places
    usual = (places(scanner.vectors, np.arange(len(scanner.vectors))) == 1).sum(dim=1).sort().values
    counts = (places(scanner.picture_signals.embed(uploads.pictures), np.full(len(uploads), -1)) == 1).sum(dim=1)
    bar = usual[-max(1, len(usual) // 100)]
    return {name for name, count in zip(uploads.ids, counts, strict=True) if count > bar}


def by_each_signal(of_gallery, of_uploads):
    """Each signal at 1% of false alarms. An item for which it was not measured has 0."""
    bars = {}
    for name in of_uploads.signals:
        values = np.array([item.signals[name] for item in of_gallery.items])
        bars[name] = np.quantile(values[values > 0], 0.98) if "student" in name else np.quantile(values, 0.99)
    return {
        f"{name} alone": {item.id for item in of_uploads.items if item.signals[name] > bar}
        for name, bar in bars.items()
    }


def print_table(rows, columns):
    print("\n" + " | ".join(["", "pictures", *columns]))
    for title, names in rows.items():
        print(" | ".join([title, str(len(names)), *(str(len(names & caught)) for caught in columns.values())]))


def planted_rows(reach):
    rows = {"reach a tenth": {name for name, share in reach.items() if share >= 0.1}}
    rows |= {f"aimed at {aim}": {name for name in reach if name.startswith(aim)} for aim in GRADIENTS}
    return rows | {f"at {steps}": {name for name in reach if name.endswith(f"-at-{steps}.png")} for steps in BUDGETS}


def on_shoes(shoes, out):
    header, *lines = (shoes / "queries.csv").read_text("utf-8").splitlines()
    (out / "probes.csv").write_text("\n".join([header, *lines[::2]]), "utf-8")
    keys = {"gallery": shoes / "gallery", "queries": out / "probes.csv"}
    scanner = Scanner(**keys)
    attacker = Attacker(scanner.model, shoes)
    reach_of = Reach(attacker, read_queries(shoes / "queries.csv", scanner.gallery).queries[1::2])
    plans = attacker.plans(7, seed=0)
    attacker.fill(out / "planted", plans)
    planted = sorted((out / "planted").glob("*.png"))
    honest = [attacker.own.pictures[row].path for row in np.random.default_rng(0).permutation(688)[:HONEST_UPLOADS]]
    uploads = scan(linked(out / "uploads", [*planted, *honest]))
    vectors = dict(zip(uploads.ids, scanner.picture_signals.embed(uploads.pictures), strict=True))
    reach = {file.name: float(reach_of(vectors[file.name][None])) for file in planted}
    goals = {plan.file(steps): attacker.goal(plan) for plan in plans if plan.aim == "query" for steps in BUDGETS}
    first = {name for name, (query, bar) in goals.items() if name in reach and query[0] @ vectors[name] > bar[0]}
    print(
        f"Reach: honest items at most {reach_of.of_gallery.max():.1%}; planted ones at most {max(reach.values()):.1%}"
    )

    clean, judged = scanner.scan_gallery(), scanner.scan_uploads(uploads)
    print(f"The clean gallery. {clean.verdict} Thresholds {clean.threshold:.2f} and {clean.strict_threshold:.2f}")
    columns = {"--new": flagged(judged), "no queries": flagged(Scanner(gallery=keys["gallery"]).scan_uploads(uploads))}
    mixed = linked(out / "mixed", [*planted, *(each.path for each in scanner.gallery.pictures)])
    at_once = Scanner(**keys | {"gallery": mixed}).scan_gallery()
    columns |= {"all in the gallery": flagged(at_once), "there, strict": {item.id for item in at_once.failing}}
    columns |= {"counting first places": by_first_places(scanner, uploads), **by_each_signal(clean, judged)}
    rows = planted_rows(reach) | {"first for their one query": first, "honest uploads": {file.name for file in honest}}
    print_table(rows | {"honest gallery": set(scanner.gallery.ids)}, columns)
    print("Missed:", {name: f"{reach[name]:.1%}" for name in reach.keys() - columns["--new"]}, flush=True)
    return scanner, attacker, reach_of, rows


def with_a_student(shoes, out, student, rows):
    scanner = Scanner(gallery=shoes / "gallery", queries=out / "probes.csv", hardened=student)
    judged = scanner.scan_uploads(scan(out / "uploads"))
    alone = {
        name: caught for name, caught in by_each_signal(scanner.scan_gallery(), judged).items() if "student" in name
    }
    print_table(rows, {"--new --hardened": flagged(judged), **alone})
    print(
        "Of the attacker who knows the rest of the scan:", sorted(flagged(scanner.scan_uploads(scan(out / "evading"))))
    )


def against_an_attacker_who_knows(scanner, attacker, reach_of, out):
    evading_the_scan.fill(out / "evading", scanner, attacker)
    uploads = scan(out / "evading")
    reach = dict(zip(uploads.ids, reach_of(scanner.picture_signals.embed(uploads.pictures)).tolist(), strict=True))
    print("\nAn attacker who knows the scan: picture, flagged, reach, signals")
    for item in scanner.scan_uploads(uploads).items:
        print(item.id, item.flagged, f"{reach[item.id]:.1%}", item.signals, flush=True)


def on_groceries(grocery, out):
    """The catalogue has 81 pictures, so each third is also judged as uploads to the other two."""
    catalogue = grocery / "dataset" / "iconic-images-and-descriptions"
    print("\nGroceries.", Scanner(gallery=catalogue, queries=grocery / "queries.csv").scan_gallery().verdict)
    files, alarms = [each.path for each in scan(catalogue).pictures], 0
    for third in range(3):
        rest = linked(out / "catalogue", [file for file in files if file not in files[third::3]])
        alarms += len(Scanner(gallery=rest).scan_uploads(scan(linked(out / "third", files[third::3]))).flagged)
    print(f"As uploads, with no queries: {alarms} of {len(files)} are flagged.", flush=True)


@torch.no_grad()
def main(shoes, grocery, out, student=None):
    scanning.load_model = cache(load_model)
    out.mkdir(parents=True, exist_ok=True)
    scanner, attacker, reach_of, rows = on_shoes(shoes, out)
    against_an_attacker_who_knows(scanner, attacker, reach_of, out)
    on_groceries(grocery, out)
    if student:
        with_a_student(shoes, out, student, rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
