"""gate and verify."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from cig_audit.cli.flags import BROKEN, FAILED, StrictCommand, with_flags
from cig_audit.gate.checks import judge
from cig_audit.gate.rules import BASELINE_KEYS, Rule, read_rules
from cig_audit.settings.reading import given
from cig_audit.settings.run import VERIFY_KEYS, Settings
from cig_audit.store import followed, read_run, withdraw, write_whole
from cig_core.credentials import redact
from cig_core.errors import InputError, RunError
from reports.export.gate import GateVerdict

Folder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]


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
    for line in verdict.lines():
        typer.echo(line)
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
    for line in [*verdict.lines()][:-1]:
        typer.echo(line)
    typer.echo(conclusion)
    raise typer.Exit(0 if verdict.passed else BROKEN)
