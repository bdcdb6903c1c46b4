"""The files beside a run's store. All of them can be made again from it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import reports
from cig_audit.settings.reading import read_toml
from cig_audit.store import STORE, as_toml, read_run, write_whole
from cig_core.credentials import redact
from cig_core.digests import digest
from cig_core.errors import InputError, RunError, refusing
from reports.findings import findings_of
from reports.records import LOCAL_SETTINGS, Run

REPORT, RESULTS, EXPORTS = "report.html", "results.json", "exports"
METRICS = "metrics.json"  # in the folder of `evaluate`
_FILE = "refused.json"


def pages_digest() -> str:
    """Another release words and draws its pages otherwise, even if it has the same version number."""
    files = sorted(Path(reports.__file__).parent.rglob("*"))
    return digest([file.read_text("utf-8") for file in files if file.suffix in (".py", ".html", ".css", ".js")])


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Runs whose folders have the same name are told apart by number."""
    runs = [read_run(folder) for folder in folders]
    own = [run.name for run in runs]
    names = [name if own.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(own, 1)]
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def results_of(run: Run) -> dict[str, Any]:
    """What results.json holds."""
    return run.as_json() | {"findings": [finding.model_dump(mode="json") for finding in findings_of(run)]}


def evidence_files(run: Run) -> Iterator[tuple[str, bytes]]:
    for attack in (attack for result in run.results for attack in result.attacks):
        if attack.file and (data := run.evidence(attack.file)):
            yield attack.file, data


def write_outputs(run: Run, folder: Path, report: bool = True) -> None:
    write_whole(folder / RESULTS, json.dumps(results_of(run), ensure_ascii=False, allow_nan=False))
    if run.local and not (folder / LOCAL_SETTINGS).exists():
        write_whole(folder / LOCAL_SETTINGS, as_toml(run.local))
    for name, data in evidence_files(run):
        write_whole(folder / name, data)
    if report:
        write_report([run], folder / REPORT, folder / EXPORTS if run.options.export else None)


def write_report(runs: Sequence[Run], page: Path, exports: Path | None = None) -> None:
    from reports.export.paper import export_files
    from reports.html import render

    write_whole(page, render(runs))
    if exports:
        for name, data in export_files(runs):
            write_whole(exports / name, data)


class Refusal(BaseModel):
    config: str  # a digest of the file's settings, if the command had a file
    reason: str


def config_digest(config: Path) -> str:
    return digest({key: value for key, value in read_toml(config).items() if key != "gate"})


@contextmanager
def refusals_kept(config: Path | None, folders: Sequence[Path]) -> Iterator[None]:
    """Word is left first and taken back on success, so that it also stands after a kill."""
    earlier = [folder for folder in folders if (folder / STORE).is_file()]

    def leave(reason: str) -> None:
        refusal = Refusal(config=config_digest(config) if config else "", reason=reason)
        for folder in earlier:
            write_whole(folder / _FILE, refusal.model_dump_json())

    leave("it did not finish")
    try:
        yield
    except (InputError, RunError) as error:
        with suppress(RunError):
            leave(redact(str(error)))
        raise
    for folder in folders:
        (folder / _FILE).unlink(missing_ok=True)


def read_refusal(folder: Path) -> Refusal | None:
    path = folder / _FILE
    with refusing(f"{path} is damaged, so run the audit's command again"):
        return Refusal.model_validate_json(path.read_bytes()) if path.exists() else None
