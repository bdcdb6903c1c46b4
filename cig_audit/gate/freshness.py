"""Whether a stored run is the audit that its audit.toml describes today, and not one left by an earlier build."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cig_audit.settings.files import file_digests, import_root, model_locations
from cig_audit.settings.reading import combine, read_guard, read_toml, read_variants, validated
from cig_audit.settings.run import Settings, locations
from cig_audit.settings.spec import PipelineSpec
from cig_audit.store.outputs import config_digest, read_refusal
from cig_core.credentials import published
from cig_core.errors import InputError
from cig_core.objects import is_object
from reports.records import Run


def require_fresh(run: Run, config: Path | None) -> list[str]:
    """Raises InputError for a stale run. Returns notes on what is in doubt."""
    refusal = read_refusal(run.folder) if run.folder else None
    if config and refusal and refusal.config == config_digest(config):
        command = f"cig-audit run {config.name}"
        raise InputError(f"{run.name} is left from an earlier audit: `{command}` has since failed ({refusal.reason})")
    notes = [f"A later `cig-audit run` into this folder failed: {refusal.reason}."] if refusal else []
    if config is None or read_toml(config).keys() <= {"gate"}:
        return notes
    asked = run.settings | run.provenance.asked_for  # before a student or a time limit changed anything
    settings = _described(run, asked, config)
    # A run may be resumed with other locations. A checkout may move, so only their names are stored and compared.
    differences = settings.differences(validated(Settings, asked), also=locations(Settings))
    if not differences and _has_another_guard(run, settings):
        differences.append("the guard's settings changed")
    unknown: list[str] = []
    if not differences:
        differences, unknown = _other_files(run, settings.changed(subset=run.settings["subset"]))
    if unknown:
        notes.append(f"These were not compared with what the run read: {'; '.join(unknown)}.")
    if differences:
        why = "; ".join(differences)
        raise InputError(f"{run.name} is not the audit that {config.name} describes: {why}. Audit into a new folder")
    return notes


def _described(run: Run, asked: dict[str, Any], config: Path) -> Settings:
    """What `run` would be asked now, given the same flags as then."""
    variant = read_variants(config).get(run.name, {})
    flags = run.provenance.flags
    if flags is None:  # they are not known, and may have said whatever the file does not
        flags = tuple(asked.keys() - read_toml(config).keys() - variant.keys())
    given = asked | {key: value for key, value in run.local.items() if key != "service"}
    return combine(Settings, config, {name: given.get(name) for name in flags}, variant)


def _has_another_guard(run: Run, settings: Settings) -> bool:
    if not (file := settings.retriever.guard) or not file.is_file():
        return False
    audited = PipelineSpec.model_validate(run.provenance.spec)
    return audited.model_copy(update={"guard": read_guard(file, settings.retriever)}).stored() != audited.stored()


def _other_files(run: Run, settings: Settings) -> tuple[list[str], list[str]]:
    """What has changed since the run read it, and what cannot be compared."""
    data, then, now = settings.data, run.provenance.files, file_digests(settings)
    places = [place for place in (data.gallery, data.queries, data.data_root) if place]
    data_is_here = any(place.exists() for place in places)  # a later job of a build may have only the run
    changed: list[str] = []
    unknown = []
    if data_is_here and not data.database and not any(map(is_object, places)):
        changed += _other_data(run, settings)
    else:
        unknown.append("the database" if data.database else "the gallery and queries, which are not here")
    if settings.retriever.service:
        unknown.append("the service")
    named = model_locations(settings)
    if not settings.retriever.is_users_own:
        named.setdefault("model", [settings.retriever.model])
    for flag in dict.fromkeys([*named, *(then or ())]):
        name = " ".join([flag, *published(named.get(flag, []))])
        if then and flag in then and flag not in now and data_is_here:
            changed.append(f"the files of {name} are gone")
        elif then is not None and flag in now:
            if now[flag] != then.get(flag):
                changed.append(f"the files of {name} changed")
            elif any(map(import_root, named[flag])):
                unknown.append(f"any file that {name} finds by a name that it computes")
        elif named.get(flag) not in (["demo"], ["random"]):
            unknown.append(
                f"{name}, of which the run has no digest" if flag in now else f"{name}, which is no file here"
            )
    return changed, unknown


def _other_data(run: Run, settings: Settings) -> Iterator[str]:
    from cig_audit.pipeline.inputs import read_inputs

    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    for name, value in (inputs.source.hashes() | {"queries": inputs.digest()}).items():
        if run.provenance.hashes.get(name) != value:
            yield f"the {name} changed"
