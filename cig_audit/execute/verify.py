"""Recomputes a run's certificates from its seed, for a second party who has the same inputs."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import query_record
from cig_audit.config.reading import of_stored_run
from cig_audit.execute import provenance
from cig_audit.execute.prepared import PreparedRun
from cig_audit.prepare.inputs import read_inputs
from cig_audit.progress import say
from cig_audit.storage.outputs import RESULTS
from cig_audit.storage.store import read_run
from cig_core.errors import InputError, did_you_mean, refuse
from reports.gate_files import Check, GateVerdict
from reports.records import CertificateRecord, QueryResult, Run

_TOLERANCE = {"float32": 2e-3, "bf16": 5e-2}  # in units of σ: rounding differs between machines and batch sizes


def verify(folder: Path, names: Sequence[str], count: int, moved: Mapping[str, Any]) -> GateVerdict:
    """`moved` has the inputs that lie elsewhere on this machine."""
    run = read_run(folder)
    for key in ("retriever", "denoiser"):  # a run from someone else must not choose what code runs here
        if (code := run.settings.get(key)) and moved.get(key) is None and not code.startswith("diffusers:"):
            raise InputError(f"this run used the code {code}; to run it, name your copy with --{key}")
    if run.settings.get("service") and moved.get("service") is None:  # nor where a token and pictures are sent
        raise InputError("this run asked a remote service; to ask it again, name your own [service] with --service")
    chosen = _choose(run, names, count)
    overrides = {"attack": "none", "promote": None, "ray": None, "cache": False, "device": run.provenance.device}
    settings = of_stored_run(run.settings, moved).changed(**overrides)
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    prepared = PreparedRun.open(settings, inputs).continuing(run.provenance)
    here, precision = provenance.describe(prepared), settings.retriever.precision
    if differences := provenance.content_differences(run.provenance, here, prepared):
        raise InputError(f"these are not the run's inputs: {'; '.join(differences)}")
    auditor, tolerance = Auditor(prepared.retriever, prepared.context), _TOLERANCE[precision]
    checks = [_queries_agree(run, prepared), *_files_agree(run, folder)]
    for stored in chosen:
        say(f'Recomputing query "{stored.query.id}"')
        checks.append(_compare(stored, auditor.audit(prepared.job(stored.query.position)).result, tolerance))
    notes = [
        f"{len(chosen)} of {len(run.results)} queries were recomputed.",
        *provenance.version_differences(run.provenance, here),
    ]
    return GateVerdict(run.name, checks, notes)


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
    same = stored <= asked and len(stored) == len(run.results) and run.provenance.planned == len(asked)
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
        where = f"{row.method}, σ = {row.sigma:g}, K = {row.k}, n = {row.n}"
        if twin is None or len(fresh.certificates) != len(stored.certificates):
            return Check(name, False, f"The stored rows are not those that its settings give ({where}).")
        if row.upload_steps is not None and not _same_steps(row, twin):
            return Check(
                name, False, f"{where}: {row.upload_steps:.6g} steps of the upload is not what its radius gives."
            )
        largest = max(largest, abs(twin.radius - row.radius))
        if abs(twin.radius - row.radius) > tolerance * row.sigma or (
            twin.status != row.status and not twin.radius + row.radius
        ):
            return Check(
                name,
                False,
                f"{where}: stored {row.status} {row.radius:.6g}, recomputed {twin.status} {twin.radius:.6g}.",
            )
    return Check(
        name, True, f"{len(stored.certificates)} certificates agree; the largest difference in radius is {largest:.2g}."
    )


def _same_steps(stored: CertificateRecord, fresh: CertificateRecord) -> bool:
    """Both rows turn a radius into steps at the same rate."""
    if stored.upload_steps is None or fresh.upload_steps is None:
        return False
    if not (stored.radius and fresh.radius):
        return stored.upload_steps <= 255 * stored.radius
    return math.isclose(stored.upload_steps / stored.radius, fresh.upload_steps / fresh.radius, rel_tol=1e-6)
