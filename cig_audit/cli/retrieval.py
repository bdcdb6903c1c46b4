"""search, evaluate, score and train."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cig_audit.cli.flags import resumable, with_flags
from cig_audit.settings.plans import search_settings
from cig_audit.settings.reading import combine, given, refuse_idle
from cig_audit.settings.run import EVALUATION_KEYS, SEARCH_KEYS, Settings
from cig_audit.store import followed, withdraw, write_whole
from cig_audit.store.outputs import METRICS
from cig_audit.train import TRAIN_KEYS, TrainSettings
from cig_core.data.gallery import require_outside
from cig_core.errors import InputError

if TYPE_CHECKING:
    from cig_audit.evaluation import Scores

Config = Annotated[Path | None, typer.Argument(help="An audit.toml. Flags win over it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with shares as fractions.")]


@with_flags(Settings, SEARCH_KEYS, first="gallery model composer retriever index".split())
def search(
    reference: Annotated[str, typer.Option(help="An image file, or a gallery id.")],
    config: Config = None,
    text: Annotated[str, typer.Option(help="The change that is asked for.")] = "",
    top: Annotated[int, typer.Option(min=1, help="How many results.")] = 10,
    sheet: Annotated[Path | None, typer.Option(help="Write a contact sheet here, as PNG.")] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Run one query on the plain retriever."""
    settings = search_settings(config, flags, SEARCH_KEYS)
    if sheet:
        require_outside(sheet, settings.data.gallery)
    from cig_audit import evaluation as plain
    from reports.figures.drawing import contact_sheet

    found = plain.search(settings, reference, text, top)
    rows: list[dict[str, Any]] = [
        {"rank": rank, "id": name, "cosine": cosine} for rank, (name, cosine, _) in enumerate(found.results, 1)
    ]
    typer.echo(json.dumps(rows) if as_json else "\n".join("{rank:3}  {cosine:.4f}  {id}".format(**row) for row in rows))
    if sheet:
        query = [("Reference", found.reference)]
        if found.pseudo_target:
            query.append(("Pseudo-target", found.pseudo_target))
        results = [
            (f"{rank}. cosine {cosine:.3f}\n{name}", image)
            for rank, (name, cosine, image) in enumerate(found.results, 1)
        ]
        write_whole(followed(sheet), contact_sheet(f"{reference} + “{text}”", [query, results]))


@with_flags(Settings, EVALUATION_KEYS, first="gallery queries model composer retriever index subset hardened k".split())
def evaluate(
    config: Config = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the metrics, and a benchmark's submission files.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Measure a retriever with no attacker: Recall@K with its interval, mAP@K and the CLIP score.

    With a student, it also gives the defended retriever's recall at each --k.
    """
    if out:
        withdraw(out / METRICS)
    from cig_audit import evaluation

    _print(evaluation.evaluate(evaluation.evaluation_settings(config, flags), out), as_json)


def score(
    dataset: Annotated[str, typer.Option(help="cirr, circo, fashioniq or genecis.")],
    annotations: Annotated[Path, typer.Option(help="The benchmark's annotations file, with targets.")],
    submission: Annotated[Path, typer.Option(help="Rankings, in the benchmark's submission format.")],
    as_json: AsJson = False,
) -> None:
    """Score a submission file. It needs no images and no model."""
    from cig_audit.evaluation import Scores
    from cig_core.data.benchmarks import BENCHMARKS, score_submission

    if dataset not in BENCHMARKS:
        raise InputError(f'unknown dataset "{dataset}"; choose from {", ".join(BENCHMARKS)}')
    _print(Scores(score_submission(dataset, annotations, submission)), as_json)


@with_flags(TrainSettings, TRAIN_KEYS, first="data out part model inversion_weights generator steps batch_size".split())
def train(**flags: Any) -> None:
    """Fine-tune CIG's generator, or train an inversion network, on image-caption pairs."""
    from cig_audit import train as training

    settings = combine(TrainSettings, None, flags)
    refuse_idle(given(flags), settings)
    with resumable():
        typer.echo(f"Saved {training.train(settings)}")


def _print(scores: "Scores", as_json: bool) -> None:
    typer.echo(json.dumps(scores.as_json(), indent=2) if as_json else "\n".join(scores.lines()))
