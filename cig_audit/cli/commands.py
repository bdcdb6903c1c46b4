"""The commands. Each imports what it needs when it runs, so that --help, report and gate skip torch."""

import argparse
import json
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from cig_audit.cli.flags import BROKEN, FAILED, StrictCommand, resumable, with_flags
from cig_audit.gate.checks import judge
from cig_audit.gate.rules import BASELINE_KEYS, Rule, read_rules
from cig_audit.progress import note, say
from cig_audit.settings import commands
from cig_audit.settings.plans import Plan, demo_plan, run_plan, search_settings
from cig_audit.settings.reading import combine, given, of_command, validated
from cig_audit.settings.run import EVALUATION_KEYS, SEARCH_KEYS, SERVING_KEYS, VERIFY_KEYS, RetrieverSettings, Settings
from cig_audit.store import followed, read_run, withdraw, write_whole
from cig_audit.store.outputs import METRICS, REPORT, read_runs, write_outputs, write_report
from cig_audit.train import TRAIN_KEYS, TrainSettings
from cig_core.credentials import redact
from cig_core.data.gallery import require_outside
from cig_core.errors import InputError, RunError, reraising
from reports import part
from reports.export.gate import GateVerdict
from reports.export.sarif import as_sarif, source_of
from reports.records import Run

_DEMO_FLAGS = (
    "composer out fusion fusion_weight sigma k n alpha seed subset stop_at_radius offset offset_rate "
    "offset_steps offset_cap attack attack_steps attack_draws attack_queries promote device ray export dry_run "
    "serve_samples serve_votes beta planted resize certify time_limit threat"
).split()
_USUAL_FLAGS = (
    "gallery queries out model composer retriever k threat attack_queries hardened time_limit dry_run".split()
)

_MOST_PRINTED = 10

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Config = Annotated[Path | None, typer.Argument(help="An audit.toml. Flags win over it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with shares as fractions.")]


@with_flags(Settings, ["model"], first=["model"])
def try_pictures(
    pictures: Annotated[Path, typer.Argument(metavar="PICTURES", help="A folder of pictures, such as a catalogue.")],
    out: Annotated[Path, typer.Option(help="A folder for the report. The same command resumes it.")] = Path("runs/try"),
    **flags: Any,
) -> None:
    """Start here: from a folder of pictures to a report, with nothing else to prepare.

    Some of the pictures play new uploads. It attacks the model's search through those, trains a small student to guard
    it, and certifies what that withstands. It leaves an audit.toml to go on from.
    """
    from cig_audit.first_audit import first_audit

    plan = first_audit(pictures, out, combine(RetrieverSettings, None, flags).model)
    _carry_out(plan)
    typer.echo(f"To go on with real uploads, or with texts, edit {plan.config}.")


@with_flags(Settings, _DEMO_FLAGS, show_defaults=False, first="out composer k threat subset export".split())
def demo(**flags: Any) -> None:
    """Audit the small model that ships with cig-audit, offline.

    It trains a student that guards the model's results, attacks the model with and without it, and proves what the
    guard withstands. The run goes to runs/demo.

    With --composer, it audits that composer under noise instead; so it does for CIG, given a flag that
    only noise or CIG has.
    """
    _carry_out(demo_plan(flags))


@with_flags(Settings, first=_USUAL_FLAGS)
def run(config: Config = None, **flags: Any) -> None:
    """Certify, attack and report. The same command resumes a run that was cut short.

    Most audits need only a dozen options. Every option is also a key of audit.toml.
    """
    _carry_out(run_plan(config, flags))


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders. Several are compared.")],
    out: Annotated[
        Path | None, typer.Option(help="The page. Default: the run's report.html, or comparison.html.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="A folder for every figure and table, as files for a paper.")
    ] = None,
    sarif: Annotated[Path | None, typer.Option(help="Also write the findings here, as SARIF 2.1.0.")] = None,
) -> None:
    """Write the report of one stored run again, or compare several."""
    withdraw(*(followed(path) for path in (out, sarif) if path))
    loaded = read_runs(runs)
    if export:
        require_outside(export, *(each.local.get(key) for each in loaded for key in ("gallery", "queries")))
    if len(runs) == 1 and out is None:
        write_outputs(loaded[0], runs[0], report=False)
    page = followed(out) if out else (runs[0] / REPORT if len(runs) == 1 else Path("comparison.html"))
    write_report(loaded, page / REPORT if page.is_dir() else page, export)
    if sarif:
        write_whole(followed(sarif), as_sarif([source_of(each) for each in loaded]))
    _finish(loaded, page)


def _carry_out(plan: Plan) -> None:
    from cig_audit.plans import carry_out

    with resumable():
        runs = carry_out(plan)
    if runs and plan.folder:
        _finish(runs, (plan.folder if len(runs) > 1 else runs[0].folder or plan.folder) / REPORT)


def _finish(runs: Sequence[Run], page: Path) -> None:
    for each in runs:
        typer.echo("\n".join(["", *part.lines(each)]))
    typer.echo(f"\nReport: {page}")
    if any(each.contradictions or not each.complete for each in runs):
        raise typer.Exit(BROKEN)


@dataclass(frozen=True)
class VerdictFiles:
    junit: Path | None = None
    markdown: Path | None = None
    json: Path | None = None

    @classmethod
    def named_in(cls, arguments: Sequence[str]) -> "VerdictFiles":
        """Finds them in a command line that may be wrong in every other way."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--junit", "--markdown", "--json"):
            parser.add_argument(flag, type=lambda text: Path(text) if text.strip() else None, nargs="?")
        return cls(**vars(parser.parse_known_args(arguments)[0]))

    def write(self, verdict: GateVerdict) -> None:
        """A file that cannot be written keeps no other from being replaced."""
        forms = ((self.junit, verdict.as_junit), (self.markdown, verdict.as_markdown), (self.json, verdict.as_json))
        errors = []
        for path, form in forms:
            try:
                if path:
                    write_whole(followed(path), form())
            except (RunError, ValueError) as error:  # ValueError: a path with no name, such as "."
                errors.append(str(error))
                with suppress(RunError):  # a full disk can still lose the old verdict
                    withdraw(followed(Path(str(path))))
        if errors:
            raise RunError("; ".join(errors))


class GateCommand(StrictCommand):
    """Withdraws the last build's verdict before anything can go wrong, even the reading of the flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not {"--help", "--help-all"} & {*args}:
            reason = "The gate ended before it reached a verdict. Its log says why."
            VerdictFiles.named_in(args).write(GateVerdict.unjudged("no run was judged", reason))
        return super().parse_args(ctx, args)


@with_flags(
    Rule, first="k radius steps threat min_certified_recall min_attacked_recall min_clean_recall baseline".split()
)
def gate(
    folder: Folder,
    config: Annotated[Path | None, typer.Option(help="An audit.toml with [[gate]] rules. Flags win in each.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write JSON here.")] = None,
    **flags: Any,
) -> None:
    """Fail the build when robustness is too low, or has fallen."""

    files = VerdictFiles(junit, markdown, json)
    if config is None and Path("audit.toml").is_file() and given(flags).keys() <= {*BASELINE_KEYS}:
        config = Path("audit.toml")
    try:
        verdict = judge(read_run(folder), read_rules(config, flags), config)
    except InputError as error:
        files.write(GateVerdict.unjudged(folder.name, redact(str(error))))
        raise
    files.write(verdict)
    typer.echo("\n".join(verdict.lines()))
    raise typer.Exit(BROKEN if verdict.void else 0 if verdict.passed else FAILED)


@with_flags(Settings, VERIFY_KEYS, first="gallery queries retriever hardened".split())
def verify(
    folder: Folder,
    query: Annotated[list[str] | None, typer.Option(help="A query's id. May be repeated.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="With no --query, check this many, drawn at random. Default: 3.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Check this running `cig-audit serve` against the run instead.")
    ] = None,
    serve_requests: Annotated[
        int | None, typer.Option(min=1, help="With --server, how often each picture is sent. Default: 4.")
    ] = None,
    **flags: Any,
) -> None:
    """Recompute some of a run's certificates from its seed and hashes, or check a server that should keep them.

    The other flags say where the run's inputs lie on this machine.
    """
    if server is not None:
        from cig_audit.serve.outside_check import check_server

        verdict = check_server(folder, server, serve_requests, given(flags | {"query": query, "count": count}))
        conclusion = f"The server {'passed' if verdict.passed else 'FAILED'} the check against {verdict.run}."
    elif serve_requests:
        raise InputError("--serve-requests needs --server")
    else:
        from cig_audit.gate.verify import verify as recompute

        verdict = recompute(folder, query or [], count or 3, flags)
        conclusion = "The certificates are confirmed." if verdict.passed else "The certificates are NOT confirmed."
    *checks, _ = verdict.lines()
    typer.echo("\n".join([*checks, conclusion]))
    raise typer.Exit(0 if verdict.passed else BROKEN)


@with_flags(
    commands.HardenSettings,
    commands.HARDEN_KEYS,
    first="out images tuning against_steps k student gallery queries model composer".split(),
)
def harden(config: Config = None, **flags: Any) -> None:
    """Train a small student that reads uploads in your image tower's place, for `run --hardened`.

    It needs no labels. The gallery, the index and the text tower stay as they are.
    """
    started, settings = time.monotonic(), commands.harden_settings(config, flags)
    from cig_audit import harden as hardening

    with resumable():
        card = hardening.harden(settings, started)
    typer.echo(card.summary)
    kind = f"against {card.against_steps:g} step(s)" if card.bounded else f"σ = {card.sigma:g}, {card.precision}"
    typer.echo(f"Student: {settings.hardening.out} ({card.architecture} at {card.size} pixels, {kind})")
    if card.weighing.ignores_picture:
        typer.echo(
            "Ignoring the picture certified as much as any use of it, so this student ignores it. That is no defence: "
            "it gives up searching by picture. Try fewer --against-steps, or more pictures like your users' uploads."
        )
    elif card.bounded and settings.retriever.composer not in (None, "sum", "image"):
        typer.echo("Next, name it as `hardened` beside its `model` in a TOML file, and run with --guard FILE --keep N")
    else:
        typer.echo(f"Next, add to `cig-audit run`: --hardened {shlex.quote(str(settings.hardening.out))}")


@with_flags(
    commands.ScanSettings,
    commands.SCAN_KEYS,
    first="gallery queries model retriever index ids false_alarms hardened".split(),
)
def scan(
    out: Annotated[Path, typer.Option(help="A folder for scan.html, scan.json and scan.sarif.")],
    config: Config = None,
    new: Annotated[Path | None, typer.Option(help="Judge this folder of uploads against the gallery instead.")] = None,
    **flags: Any,
) -> None:
    """Rank a gallery's items by how likely they are to be planted, or judge uploads before they are admitted.

    It exits with 1 if an item is beyond the strict threshold or, with --new, if any upload is flagged.
    """
    withdraw(out / "scan.html", out / "scan.json", out / "scan.sarif")
    commands.scan_settings(config, flags)  # a wrong setting is refused before torch is imported
    from cig_audit.scan.scanner import scan_into
    from reports.scan import HTML

    with resumable():
        found = scan_into(out, new, config, flags)
    note(*found.notices)
    for item in found.flagged[:_MOST_PRINTED]:
        typer.echo(f"{found.severity(item):8} {item.score:6.1f}  {item.id!r}: {item.reasons[0]}")
    typer.echo(f"{found.verdict}\n{found.expectation}\nPage: {out / HTML}")
    raise typer.Exit(FAILED if found.failing else 0)


@with_flags(Settings, SERVING_KEYS, show_defaults=False, first="retriever service guard gallery hardened".split())
@with_flags(commands.Limits, first=["workers"])
def serve(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    k: Annotated[int | None, typer.Option(help="Which K of the run. Default: its largest.")] = None,
    sigma: Annotated[float | None, typer.Option(help="Which σ, if the run has several.")] = None,
    offset: Annotated[str | None, typer.Option(help="Which offset, if the run has several.")] = None,
    **flags: Any,
) -> None:
    """Answer searches over HTTP with the retriever that a run certified.

    The flags for models and data say where the run's inputs lie now. A plug-in or a service is used only if you name
    it again. If CIG_AUDIT_TOKEN is set, requests need it as a bearer token.
    """
    limits = validated(commands.Limits, given({key: flags.pop(key) for key in commands.Limits.model_fields}))
    if limits.deployed_seconds >= limits.answer_seconds:  # or a late plain retriever would fail the request
        limits = limits.model_copy(update={"deployed_seconds": limits.answer_seconds / 2})
    with reraising(ImportError, InputError, "serving over HTTP needs cig-audit[serve]"):
        from cig_audit.serve.http import listening
    token = listening.token_from_environment()
    with listening.reserve(host, port) as reserved:
        from cig_audit.serve.http import create_app
        from cig_audit.serve.served import ServedRetriever

        retriever = ServedRetriever(
            folder, k=k, sigma=sigma, offset=offset, deployed_seconds=limits.deployed_seconds, **given(flags)
        )
        say(retriever.guarantee.statement)
        app = create_app(retriever, limits, token, on_loopback=listening.is_loopback(reserved))
        listening.listen(listening.server_for(app, limits), reserved, token is not None)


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

    typer.echo(evaluation.evaluate(evaluation.evaluation_settings(config, flags), out).as_text(as_json))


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
    typer.echo(Scores(score_submission(dataset, annotations, submission)).as_text(as_json))


@with_flags(TrainSettings, TRAIN_KEYS, first="data out part model inversion_weights generator steps batch_size".split())
def train(**flags: Any) -> None:
    """Fine-tune CIG's generator, or train an inversion network, on image-caption pairs."""
    from cig_audit import train as training

    settings = of_command(TrainSettings, None, flags)
    with resumable():
        typer.echo(f"Saved {training.train(settings)}")
