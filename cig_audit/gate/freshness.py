"""Whether a stored run is the audit that its audit.toml describes today, and not one left by an earlier build."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cig_audit.settings.reading import combine, read_guard, read_toml, validated
from cig_audit.settings.run import Settings, locations
from cig_audit.settings.spec import PipelineSpec
from cig_audit.store.outputs import config_digest, read_refusal
from cig_core.digests import digest
from cig_core.errors import InputError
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
    differences = list(_other_settings(settings, validated(Settings, asked)))
    if not differences and _has_another_guard(run, settings):
        differences.append("the guard's settings changed")
    data = settings.data
    # Reading an index or a benchmark can take minutes, so only `run` looks at those, as it does at the weights.
    if not differences and data.gallery and data.queries and not data.index:
        if data.gallery.exists() or data.queries.exists():
            differences += _other_files(run, settings.changed(subset=run.settings.get("subset")))
        else:
            notes.append(f"The gallery and queries of {config.name} are not here, so they were not compared.")
    if differences:
        raise InputError(
            f"{run.name} is not the audit that {config.name} describes: {'; '.join(differences)}. Run it again, into "
            "a new folder if it is refused"
        )
    return notes


def _described(run: Run, asked: dict[str, Any], config: Path) -> Settings:
    """What `run` would be asked now, given the same flags as then."""
    values = read_toml(config)
    variant = _variant(values.get("runs"), run.name)
    flags = run.provenance.flags
    if flags is None:  # they are not known, and may have said whatever the file does not
        flags = tuple(asked.keys() - values.keys() - {key.replace("-", "_") for key in variant})
    given = asked | {key: value for key, value in run.local.items() if key != "service"}
    return combine(Settings, config, {name: given.get(name) for name in flags}, variant)


def _variant(variants: object, name: str) -> dict[str, Any]:
    for variant in variants if isinstance(variants, list) else ():
        if isinstance(variant, dict) and variant.get("name") == name:
            return {key: value for key, value in variant.items() if key != "name"}
    return {}


def _other_settings(now: Settings, then: Settings) -> Iterator[str]:
    yield from now.differences(then)
    # A run may be resumed with these changed. A checkout may move, so only names are stored and compared.
    before, after = then.stored(), now.stored()
    for key in locations(Settings):
        if before[key] != after[key]:
            yield f"{key} was {before[key]}, and is now {after[key]}"


def _has_another_guard(run: Run, settings: Settings) -> bool:
    if not (file := settings.retriever.guard) or not file.is_file():
        return False
    audited = PipelineSpec.model_validate(run.provenance.spec)
    return audited.model_copy(update={"guard": read_guard(file, settings.retriever)}).stored() != audited.stored()


def _other_files(run: Run, settings: Settings) -> Iterator[str]:
    from cig_audit.pipeline.inputs import read_inputs

    inputs, hashes = read_inputs(settings.data, settings.retriever.pseudo_targets), run.provenance.hashes
    if digest(inputs.source.digest(), None) != hashes["gallery"]:
        yield "the gallery changed"
    if inputs.digest() != hashes["queries"]:
        yield "the queries changed"
