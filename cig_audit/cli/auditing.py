"""try, demo, run and report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cig_audit.cli.flags import BROKEN, resumable, with_flags
from cig_audit.settings.plans import Plan, demo_plan, run_plan
from cig_audit.settings.reading import combine
from cig_audit.settings.run import RetrieverSettings, Settings
from cig_audit.store import followed, withdraw, write_whole
from cig_audit.store.outputs import REPORT, read_runs, write_outputs, write_report
from cig_core.data.gallery import require_outside
from reports import part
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
def run(
    config: Annotated[Path | None, typer.Argument(help="An audit.toml. Flags win over it.")] = None, **flags: Any
) -> None:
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
