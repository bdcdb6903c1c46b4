"""harden, scan and serve."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from cig_audit.cli.flags import FAILED, resumable, with_flags
from cig_audit.cli.judging import Folder
from cig_audit.progress import say
from cig_audit.settings import commands
from cig_audit.settings.reading import given, validated
from cig_audit.settings.run import SERVING_KEYS, Settings
from cig_audit.store import withdraw
from cig_core.errors import InputError

_MOST_PRINTED = 10
Config = Annotated[
    Path | None, typer.Argument(help="An audit.toml, for its retriever, gallery and queries. Flags win over it.")
]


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
    for notice in found.notices:
        say(f"Note: {notice}")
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

    It runs any plug-in and calls any service that the run names, so serve only runs that you trust. If CIG_AUDIT_TOKEN
    is set, requests need it as a bearer token. The flags for models and data say where the run's inputs lie now.
    """
    limits = validated(commands.Limits, given({key: flags.pop(key) for key in commands.Limits.model_fields}))
    if limits.deployed_seconds >= limits.answer_seconds:  # or a late deployed search would fail the request
        limits = limits.model_copy(update={"deployed_seconds": limits.answer_seconds / 2})
    try:
        from cig_audit.serve.http import listening
    except ImportError as error:
        raise InputError(f"serving over HTTP needs cig-audit[serve] ({error})") from error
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
