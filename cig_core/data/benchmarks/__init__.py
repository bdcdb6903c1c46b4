"""The four benchmarks of composed image retrieval, in their published layouts."""

from collections.abc import Sequence
from pathlib import Path

from cig_core.data.benchmarks import circo, cirr, fashioniq, genecis
from cig_core.data.benchmarks.base import Entry, published_json
from cig_core.data.pictures import Picture
from cig_core.errors import InputError, did_you_mean, refuse

BENCHMARKS = {"cirr": cirr.CIRR, "circo": circo.CIRCO, "fashioniq": fashioniq.FASHIONIQ, "genecis": genecis.GENECIS}


def read_split(name: str, root: Path, split: str, categories: Sequence[str]) -> tuple[list[Entry], dict[str, Picture]]:
    known = BENCHMARKS[name].categories
    refuse([f'{name} has no category "{each}"{did_you_mean(each, known)}' for each in categories if each not in known])
    return BENCHMARKS[name].read_split(root, split, [each for each in known if each in (categories or known)])


def score_submission(name: str, annotations: Path, submission: Path) -> dict[str, float]:
    benchmark = BENCHMARKS[name]
    entries = benchmark.read_entries(annotations)
    if not entries or not all(entry.targets for entry in entries):
        raise InputError(f"{annotations} has no targets; only the benchmark's server can score a test split")
    with published_json(submission, f"a {name} submission") as content:
        rankings = benchmark.read_submission(content, entries)
        known, problems = {entry.id: None for entry in entries}, []
        for ranked in rankings.values():
            problems += [f"query {key} has no ranking" for key in known if key not in ranked]
            for key, names in ranked.items():
                if key not in known:
                    problems.append(f"query {key} is not in {annotations.name}")
                elif not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                    problems.append(f"query {key} should have a list of image names")
                elif len(set(names)) < len(names):
                    problems.append(f"query {key} lists an image twice")
    refuse([f"{submission.name}: {problem}" for problem in problems])
    return benchmark.score(entries, rankings)
