"""The command line. Commands import what they need when they run, so that --help, report and gate skip torch."""

import atexit
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from cig_audit.cli import commands
from cig_audit.cli.flags import BAD_INPUT, BROKEN, StrictCommand
from cig_audit.progress import say
from cig_core.credentials import redact
from cig_core.errors import InputError, RunError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
app.command("try", cls=StrictCommand)(commands.try_pictures)
for command in (
    commands.demo,
    commands.run,
    commands.report,
    commands.scan,
    commands.harden,
    commands.gate,
    commands.verify,
    commands.serve,
    commands.search,
    commands.evaluate,
    commands.score,
    commands.train,
):
    app.command(cls=commands.GateCommand if command is commands.gate else StrictCommand)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"cig-audit {version('cig-audit')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """How far must an attacker change a query image before a composed image retriever loses the right result?

    Exit codes: 0 done or passed; 1 gate failed; 2 bad input; 3 incomplete run, contradicted certificate or our fault.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an output that cannot show "σ" must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():  # in a log too, the hub shows each download's size and progress
        os.environ.setdefault("TQDM_POSITION", "-1")
        os.environ.setdefault("TQDM_MININTERVAL", "15")
    atexit.register(gc.freeze)  # or Python ends by searching all of torch's objects for cycles, for over a second
    try:
        app(_with_ray_address(sys.argv[1:] if arguments is None else arguments), prog_name="cig-audit")
    except (InputError, RunError) as error:
        say(f"Error: {redact(str(error))}")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else BROKEN)
    except Exception:
        say(redact(traceback.format_exc()))
        say("Error: this is a fault in cig-audit, not in your input. What a run had saved is intact.")
        sys.exit(BROKEN)
    sys.exit(0)


def _with_ray_address(arguments: Sequence[str]) -> list[str]:
    """A bare --ray means --ray local."""
    pairs = zip(arguments, [*arguments[1:], "--"], strict=False)
    return ["--ray=local" if word == "--ray" and not _is_address(following) else word for word, following in pairs]


def _is_address(word: str) -> bool:
    is_settings_file = word.lower().endswith(".toml") or (os.path.isfile(word) and word not in ("local", "auto"))
    return not (word.startswith("--") or is_settings_file)
