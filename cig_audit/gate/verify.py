"""Checks someone else's run: its store against its inputs, and its other files against its store."""

import json
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cig_audit.audit import provenance
from cig_audit.audit.job import query_record
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.progress import say
from cig_audit.settings.reading import anchored
from cig_audit.settings.run import AttackSettings, Settings
from cig_audit.settings.spec import spec_of
from cig_audit.store import read_run
from cig_audit.store.outputs import EXPORTS, REPORT, RESULTS, evidence_files, pages_digest, results_of
from cig_core.errors import InputError, did_you_mean, refuse
from cig_core.loading import usual_torch_modes
from reports.export.gate import Check, GateVerdict
from reports.export.paper import export_files
from reports.html import render
from reports.measures.numbers import counted, listed
from reports.records import CaseRecord, QueryResult, RankingRecord, Run
from reports.summary.cautions import why_void

_TOLERANCE = {"float32": 2e-3, "bf16": 5e-2}  # in units of σ: rounding differs between machines and batch sizes

_MARGIN_TOLERANCE = 10  # times that. Some margins count samples, and one of those may fall the other way
_ASKED = {"id", "position", "reference", "text", "targets", "scopes", "excluded", "candidates", "group", "attacked"}
_CASE = {*CaseRecord.model_fields, "conditional", "target", "alpha", "drawn", "projected"}
_OF_FIGURES = (".csv", ".tsv", ".md", ".tex")
# A page's pictures depend on the fonts at hand, and its commands on where the run's inputs lie.
_OF_ITS_MACHINE = re.compile(r"data:image/[^\"']*|<pre\b.*?</pre>|<code\b.*?</code>", re.DOTALL)
_SEARCH_TOLERANCE = 0.01  # where nothing is sampled, rounding can move a bisection by its last step
_PAGES_UNCHECKED = "Its report and exports come from another release, and were not checked; read `cig-audit report`'s."
_WITHOUT_ATTACKS: dict[str, Any] = dict(AttackSettings(attack="none"))


@usual_torch_modes()
def verify(folder: Path, names: Sequence[str], count: int, moved: Mapping[str, Any]) -> GateVerdict:
    """`moved` has the inputs that lie elsewhere on this machine."""
    run = read_run(folder, to_recompute=True)
    chosen = _choose(run, names, count)
    if (used := ", ".join(run.provenance.users_bounds)) and not moved.get("bound"):
        raise InputError(f"this run used the bound {used}; to run that again, name your own with --bound")
    bounds = anchored(Settings, {"bound": moved.get("bound")}, Path())
    settings, spec = spec_of(run, {**moved, "bound": None}, **bounds, **_WITHOUT_ATTACKS, ray=None, cache=False)
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    prepared = PreparedRun.open(settings, inputs, spec)
    here, precision = provenance.describe(prepared), spec.defended_model.precision
    if differences := provenance.content_differences(run.provenance, here, prepared):
        raise InputError(f"these are not the run's inputs: {'; '.join(differences)}")
    prepared.context.catalogue.as_audited(run)  # refuses vectors, kept for a server, that this model does not give
    auditor, tolerance = Auditor(prepared.models, prepared.context), _TOLERANCE[precision]
    written_here = run.provenance.pages_digest == pages_digest()  # or else only its records can be compared
    problem = why_void(run)
    checks = [
        Check("the run", not problem, problem or "It ended, and no attack contradicts it."),
        _queries_agree(run, prepared),
        *_files_agree(run, folder, written_here),
    ]
    for stored in chosen:
        say(f'Recomputing query "{stored.query.id}"')
        done = auditor.audit(prepared.job(stored.query.position))
        assert done is not None  # it has no deadline
        checks.append(_compare(stored, done.result, tolerance))
    notes = [
        f"{len(chosen)} of {len(run.results)} queries were recomputed. No attack was repeated.",
        *([] if written_here else [_PAGES_UNCHECKED]),
        *(f"An attack contradicts your bound {name}, whatever radii it gives." for name in run.contradicted_bounds),
        *provenance.version_differences(run.provenance, here),
    ]
    return GateVerdict(run.name, checks, notes)


def _choose(run: Run, names: Sequence[str], count: int) -> list[QueryResult]:
    done = {result.query.id: result for result in run.results if result.certificates}
    unknown = [name for name in names if name not in done]
    refuse([f'the run has no certificate for query "{name}"{did_you_mean(name, done)}' for name in unknown])
    if not done:
        raise InputError("the run has no certificates")
    # Not by the run's seed: its author must not know which queries will be checked.
    return [done[name] for name in names or random.SystemRandom().sample(list(done), min(count, len(done)))]


def _queries_agree(run: Run, prepared: PreparedRun) -> Check:
    """Recomputing a result proves little unless none was dropped. A time limit can only cut the seeded order short."""
    name, order, options = "the stored queries", prepared.inputs.order, run.options
    stored = {result.query.position: result for result in run.results}
    if len(stored) < len(run.results) or run.provenance.planned + run.provenance.untried != len(order):
        return Check(name, False, f"They are not the {len(order):,} of the inputs, each once.")
    problems, cut_short = [], False
    for place, position in enumerate(order):
        query, result = prepared.inputs.task.queries[position], stored.get(position)
        attacked = options.attack != "none" and place < (options.attack_queries or len(order))
        asked = query_record(query, position, attacked, prepared.context.ids)
        if result is None or "certificates" in result.query.pending:
            cut_short = True
            if not run.provenance.given_up:
                problems.append(f'"{query.id}" is missing')
        elif cut_short and run.provenance.given_up and not result.query.error:
            problems.append(f'"{query.id}" was certified, though an earlier one was passed over')
        elif result.query.model_dump(include=_ASKED) != asked.model_dump(include=_ASKED):
            problems.append(f'"{query.id}" is not as the inputs have it')
        elif attacked and not (result.attacks or result.query.pending or result.query.error):
            problems.append(f'"{query.id}" lacks its attacks')
    return Check(name, not problems, f"{listed(problems, 5)}." if problems else "They are those of the inputs.")


def _files_agree(run: Run, folder: Path, written_here: bool) -> Iterator[Check]:
    def check(name: str, same: bool) -> Check:
        return Check(name, same, "The store bears it out." if same else "The store does not bear it out.")

    if (folder / RESULTS).exists():
        yield check(RESULTS, _results_agree(run, (folder / RESULTS).read_bytes(), written_here))
    if written_here and (folder / REPORT).exists():
        page = (folder / REPORT).read_text(encoding="utf-8", errors="replace")
        names = dict.fromkeys([Path(run.provenance.folder).name, run.name])  # its folder may have been renamed since
        pages = (render([replace(run, name=name)]) for name in names)
        yield check(REPORT, any(_OF_ITS_MACHINE.sub("", page) == _OF_ITS_MACHINE.sub("", own) for own in pages))
    files: list[tuple[str, bytes | str]] = [*evidence_files(run)]
    if written_here and (folder / EXPORTS).exists():
        files += [(f"{EXPORTS}/{name}", data) for name, data in export_files([run]) if name.endswith(_OF_FIGURES)]
    for name, data in files:
        expected = data.encode() if isinstance(data, str) else data
        if (folder / name).exists() and (folder / name).read_bytes() != expected:
            yield check(name, False)


def _results_agree(run: Run, written: bytes, whole: bool) -> bool:
    stored = json.loads(json.dumps(results_of(run)))
    try:
        found = json.loads(written)
        if whole:
            return bool(found == stored)
        kinds = ("queries", "rankings", "certificates", "attacks")
        pairs = (pair for kind in kinds for pair in zip(found[kind], stored[kind], strict=True))
        return all(row.items() <= own.items() for row, own in pairs)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _compare(stored: QueryResult, fresh: QueryResult, tolerance: float) -> Check:
    name = f'query "{stored.query.id}"'
    if fresh.query.error:
        return Check(name, False, f"It failed here: {fresh.query.error}")
    if problem := next(_differences(stored, fresh, tolerance), None):
        return Check(name, False, problem)
    pairs = zip(sorted(stored.certificates, key=_case), sorted(fresh.certificates, key=_case), strict=True)
    largest = max(abs(row.radius - twin.radius) for row, twin in pairs)
    agreeing = counted(len(stored.certificates), "certificate agrees", "certificates agree")
    return Check(name, True, f"{agreeing}; the largest difference in radius is {largest:.2g}.")


def _case(row: CaseRecord) -> str:
    return row.model_dump_json(include=_CASE)


def _differences(stored: QueryResult, fresh: QueryResult, tolerance: float) -> Iterator[str]:
    if stored.query.trained_on != fresh.query.trained_on:
        yield "It misstates whether the student was trained on its picture."
    rows = sorted([*stored.certificates, *stored.estimates], key=_case)  # a user's bounds may be named in any order
    twins = sorted([*fresh.certificates, *(fresh.estimates if stored.estimates else ())], key=_case)
    if [*map(_case, rows)] != [*map(_case, twins)]:
        yield "The stored rows are not those that its settings give."
        return
    for row, twin in zip(rows, twins, strict=True):
        where = f"{row.method}, K = {row.k}" + (f", σ = {row.sigma:g}, n = {row.n}" if row.sigma else "")
        for field, value in row:
            if not _agrees(row, twin, field, tolerance):
                yield f"{where}: the stored {field} is {value}, and the recomputed one {getattr(twin, field)}."
    ks = {row.k for row in stored.certificates}
    then, now = ([_hits(ranking, ks) for ranking in result.rankings] for result in (stored, fresh))
    if then != now and tolerance == _TOLERANCE["float32"]:  # half precision swaps near ties
        yield "Its results with no attacker are not those that were found here."


def _agrees(row: CaseRecord, twin: CaseRecord, field: str, tolerance: float) -> bool:
    stored, fresh = dict(row), dict(twin)
    then, now, sigma = stored[field], fresh[field], stored["sigma"]
    if field == "status":  # a radius within the tolerance of 0 may be on either side of it
        return then == now or stored["radius"] + fresh["radius"] > 0
    if then == now or then is None or now is None:
        return then == now or (then is None and field.startswith(("needed_n", "upload_steps")))
    if field.startswith("needed_n"):  # it goes as the inverse square of the margin
        return abs(then**-0.5 - now**-0.5) <= _MARGIN_TOLERANCE * tolerance
    if field.startswith("margin"):
        return abs(then - now) <= _MARGIN_TOLERANCE * tolerance
    if not sigma:
        return math.isclose(then, now, rel_tol=_SEARCH_TOLERANCE)
    if field != "upload_steps":
        return abs(then - now) <= tolerance * sigma
    if not (stored["radius"] and fresh["radius"]):
        return then <= 255 * stored["radius"]
    return math.isclose(then / stored["radius"], now / fresh["radius"], rel_tol=1e-6)  # the same rate of exchange


def _hits(ranking: RankingRecord, ks: Collection[int]) -> list[object]:
    """What the figures with no attacker take from it."""
    within = [rank is not None and rank <= k for rank in (ranking.rank, ranking.text_only_rank) for k in ks]
    return [ranking.target, within, [(each.k, each.requests, each.hits) for each in ranking.served]]
