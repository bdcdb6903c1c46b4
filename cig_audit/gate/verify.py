"""Recomputes a run's certificates from its seed, for a second party who has the same inputs."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cig_audit.audit import provenance
from cig_audit.audit.job import Job, query_record
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.progress import say
from cig_audit.settings.reading import anchored
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import spec_of
from cig_audit.store import read_run
from cig_audit.store.outputs import RESULTS
from cig_core.errors import InputError, did_you_mean, refuse
from cig_core.loading import usual_torch_modes
from reports.export.gate import Check, GateVerdict
from reports.records import CertificateRecord, QueryResult, Run

_TOLERANCE = {"float32": 2e-3, "bf16": 5e-2}  # in units of σ: rounding differs between machines and batch sizes

_SEARCH_TOLERANCE = 0.01  # where nothing is sampled, rounding can move a bisection by its last step
_WITHOUT_ATTACKS: dict[str, Any] = {
    "attack": "none",
    "attack_retriever": (),
    "promote": None,
    "ranks_only": False,
    "transfer_from": None,
}


@usual_torch_modes()
def verify(folder: Path, names: Sequence[str], count: int, moved: Mapping[str, Any]) -> GateVerdict:
    """`moved` has the inputs that lie elsewhere on this machine."""
    run = read_run(folder)
    chosen = _choose(run, names, count)
    if (used := ", ".join(run.provenance.users_bounds)) and not moved.get("bound"):
        raise InputError(f"this run used the bound {used}; to run that again, name your own with --bound")
    bounds = anchored(Settings, {"bound": moved.get("bound")}, Path())
    settings, spec = spec_of(run, {**moved, "bound": None}, **bounds, **_WITHOUT_ATTACKS, ray=None, cache=False)
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    prepared = PreparedRun.open(settings, inputs, spec).continuing(run.provenance)
    here, precision = provenance.describe(prepared), spec.proved_model.precision
    if differences := provenance.content_differences(run.provenance, here, prepared):
        raise InputError(f"these are not the run's inputs: {'; '.join(differences)}")
    auditor, tolerance = Auditor(prepared.models, prepared.context), _TOLERANCE[precision]
    checks = [_queries_agree(run, prepared), *_files_agree(run, folder)]
    for stored in chosen:
        say(f'Recomputing query "{stored.query.id}"')
        done = auditor.audit(_job_for(run, prepared, stored))
        assert done is not None  # it has no deadline
        checks.append(_compare(stored, done.result, tolerance))
    notes = [
        f"{len(chosen)} of {len(run.results)} queries were recomputed.",
        *(f"An attack contradicts your bound {name}, whatever radii it gives." for name in run.contradicted_bounds),
        *provenance.version_differences(run.provenance, here),
    ]
    return GateVerdict(run.name, checks, notes)


def _job_for(run: Run, prepared: PreparedRun, stored: QueryResult) -> Job:
    job, rows = prepared.job(stored.query.position), prepared.inputs.source.gallery.rows
    if stored.query.targets or run.provenance.unlabelled_target == "plain":
        return job
    targets = {
        (each.scope, each.sigma, each.offset): rows[each.target] for each in stored.rankings if each.target in rows
    }
    return replace(job, stored_targets=targets)


def _choose(run: Run, names: Sequence[str], count: int) -> list[QueryResult]:
    done = {result.query.id: result for result in run.results if result.certificates}
    refuse(
        [
            f'the run has no certificate for query "{name}"{did_you_mean(name, done)}'
            for name in names
            if name not in done
        ]
    )
    if not done:
        raise InputError("the run has no certificates")
    # Not by the run's seed: its author must not know which queries will be checked.
    return [done[name] for name in names or random.SystemRandom().sample(list(done), min(count, len(done)))]


def _queries_agree(run: Run, prepared: PreparedRun) -> Check:
    """Recomputing a result proves little unless every query is there once, as the inputs have it."""
    queries, named = prepared.inputs.task.queries, {"id", "position", "reference", "text", "targets", "scopes"}
    asked = {
        query_record(queries[position], position, False, prepared.context.ids).model_dump_json(include=named)
        for position in prepared.inputs.order
    }
    stored = {result.query.model_dump_json(include=named) for result in run.results}
    planned, untried = run.provenance.planned, run.provenance.untried
    same = stored <= asked and len(stored) == len(run.results) and planned <= len(asked) <= planned + untried
    return Check("the stored queries", same, f"They are {'' if same else 'not '}those of the inputs, each once.")


def _files_agree(run: Run, folder: Path) -> Iterator[Check]:
    if (folder / RESULTS).exists():
        try:
            rows = json.loads((folder / RESULTS).read_bytes())["certificates"]
            same = [CertificateRecord.model_validate(row) for row in rows] == [
                c for r in run.results for c in r.certificates
            ]
        except (ValueError, KeyError, TypeError):
            same = False
        yield Check(RESULTS, same, f"Its certificates are {'' if same else 'not '}those of the store.")


def _compare(stored: QueryResult, fresh: QueryResult, tolerance: float) -> Check:
    name = f'query "{stored.query.id}"'
    if fresh.query.error:
        return Check(name, False, f"It failed here: {fresh.query.error}")
    measured = {"radius", "upload_steps", "status", "margin", "margin_lower"}
    again = {row.model_dump_json(exclude=measured): row for row in fresh.certificates}
    largest = 0.0
    for row in stored.certificates:
        twin = again.pop(row.model_dump_json(exclude=measured), None)
        where = f"{row.method}, K = {row.k}" + (f", σ = {row.sigma:g}, n = {row.n}" if row.sigma else "")
        if twin is None or len(fresh.certificates) != len(stored.certificates):
            return Check(name, False, f"The stored rows are not those that its settings give ({where}).")
        if row.upload_steps is not None and not _same_steps(row, twin):
            return Check(
                name, False, f"{where}: {row.upload_steps:.6g} steps of the upload is not what was found here."
            )
        largest = max(largest, abs(twin.radius - row.radius))
        allowed = tolerance * row.sigma if row.sigma else _SEARCH_TOLERANCE * twin.radius
        if abs(twin.radius - row.radius) > allowed or (twin.status != row.status and not twin.radius + row.radius):
            return Check(
                name,
                False,
                f"{where}: stored {row.status} {row.radius:.6g}, recomputed {twin.status} {twin.radius:.6g}.",
            )
    return Check(
        name, True, f"{len(stored.certificates)} certificates agree; the largest difference in radius is {largest:.2g}."
    )


def _same_steps(stored: CertificateRecord, fresh: CertificateRecord) -> bool:
    """Where there is noise, both rows turn a radius into steps at the same rate."""
    if stored.upload_steps is None or fresh.upload_steps is None:
        return False
    if not stored.sigma:
        return math.isclose(stored.upload_steps, fresh.upload_steps, rel_tol=_SEARCH_TOLERANCE)
    if not (stored.radius and fresh.radius):
        return stored.upload_steps <= 255 * stored.radius
    return math.isclose(stored.upload_steps / stored.radius, fresh.upload_steps / fresh.radius, rel_tol=1e-6)
