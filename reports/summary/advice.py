"""What the owner of a retriever should do after this run: the first screen's advice, and the findings' remedies.

Each command starts from the run's own settings file, so it is about the very retriever that was audited."""

import shlex
from dataclasses import dataclass, replace
from math import ceil
from pathlib import PurePath
from typing import NamedTuple

from reports.measures.attacks import Trial
from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import Change, Share
from reports.measures.views import PLAIN, RetrieverKey, View, guard_keeps, step_size
from reports.records import LOCAL_SETTINGS, Run
from reports.summary.scorecard import Scorecard
from reports.wording import ignores_picture, retriever_name

_ADD_THE_TEXT = (None, "sum", "image")  # the composers for which an mlp student can stand

_MOST_COST = 0.1  # of honest users' right results, at the upper end of its interval
_FIRST_RESULTS = 3  # of the plain retriever's, which stand for the right ones where queries name no target

FOR_AN_UPLOAD = (
    "Keep it out of the gallery until someone has looked at it, and at who supplied it. If it is honest, admit a "
    "rescaled copy."
)
FOR_AN_ITEM = (
    "Look at the picture, and at who supplied it. If it is planted, take it out of the gallery and the index, and "
    "check that seller's other pictures. Screen uploads with `cig-audit scan --new` before they are admitted."
)
FOR_A_CONTRADICTION = (
    "Deploy nothing on these certificates. Check with `cig-audit verify` that the retriever is one fixed function; if "
    "it is, report a bug in cig-audit."
)
REMEDIES = {  # by threat
    "gallery": "Hardening does nothing against planted pictures. Find them with `cig-audit scan`, and screen uploads "
    "with `cig-audit scan --new`. No scan finds a picture that simply looks like the target, so show a page of "
    "results: each planted picture takes only one place. `--k 10 --planted 3` certifies that for changed uploads too.",
    "text": "Normalise letter case and look-alike characters, and correct spelling, before the text is encoded. No "
    "certificate covers a changed text, and hardening does not help.",
    "everyday": "Show more results, or use a model that is steadier under these edits. Most of them are far larger "
    "than any certified radius.",
}


@dataclass(frozen=True)
class Advice:
    text: str
    commands: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()


class Shortfall(NamedTuple):
    """A reason not to serve the defended retriever, and what might mend it."""

    reason: str
    mend: Advice


_ATTACK_HARDER = Advice("Keep the plain retriever, unless a longer attack (`--attack-steps`) breaks more queries.")
_AUDIT_MORE = Advice("Audit more queries, of pictures that nothing was trained or tuned on.")


def shortfalls(card: Scorecard) -> list[Shortfall]:
    """None, if it is worth serving. All are judged at one size, on the queries that nothing was trained or tuned on."""
    view, defended = card.view, card.defended
    assert defended and defended.smoothing
    if ignores_picture(view.run):
        return [Shortfall("This student ignores the picture, which defends nothing.", _certify_more(card))]
    if view.conditional(defended.smoothing):
        return [Shortfall("Its certificates are conditional, and a live request would void them.", _certify_more(card))]
    if card.decided_up_to < 1:
        return [Shortfall("Sampling stopped before it reached one step.", _certify_more(card))]
    if not _has_embeddings(view.run) and any(result.query.text for result in view.results):
        return [Shortfall("A service that only ranks does not tell what the text alone gets.", _certify_more(card))]
    held_out = replace(view, results=[result for result in view.defended.results if not result.query.trained_on])
    if not held_out.results:
        return [Shortfall("Its student was trained or tuned on every one of these queries.", _AUDIT_MORE)]
    names = (result.query.id for result in held_out.results)
    certified = dict(zip(names, card.certified_sizes(held_out, defended.smoothing), strict=True))
    size, against_plain = _against_the_plain_retriever(card, certified)
    found = (_against_ignoring_the_picture(card, certified, size), _cost(card, held_out, defended), against_plain)
    return [each for each in found if each]


def _against_the_plain_retriever(card: Scorecard, certified: dict[str, float]) -> tuple[float, Shortfall | None]:
    """The smallest size at which the plain retriever kept fewer queries than are certified; or else one step.

    Less than a step does not count, since a file can change by a whole one. Nor does a loss that is unconfirmed."""
    trial, shortfall = card.attacked.get(PLAIN), None
    for size in (size for size in card.budgets if trial and 1 <= size <= card.decided_up_to):
        standings = trial.standings(size) if trial else {}
        tried = [query for query in certified if standings.get(query, "not tried") != "not tried"]
        kept = Share.of(standings[query] in ("held", "unconfirmed") for query in tried)
        covered = sum(certified[query] >= size for query in tried)
        if kept.count < covered:
            return size, None
        if tried and shortfall is None:
            sentence = (
                f"Under an attack of {card.size_name(size)}, the plain retriever kept {kept.in_words()} queries, and "
                f"the certificates cover no more of those ({covered:,})."
            )
            shortfall = Shortfall(sentence, _ATTACK_HARDER)
    return 1, shortfall or Shortfall("The plain retriever was not attacked at a whole step, to compare.", _attack(card))


def _against_ignoring_the_picture(card: Scorecard, certified: dict[str, float], size: float) -> Shortfall | None:
    covered = [own >= size for own in certified.values()]
    blind = [card.blind.right[query] for query in certified]
    if Change.of_flags(blind, covered).direction > 0:
        return None
    figures = f"At {card.size_name(size)} it is certified for {Share.of(covered).in_words()} queries"
    if sum(covered) > sum(blind):
        return Shortfall(f"{figures}, which beats {card.blind.name} ({sum(blind):,}) only within chance.", _AUDIT_MORE)
    return Shortfall(f"{figures}, which does not beat {card.blind.name} ({sum(blind):,}).", _certify_more(card))


def _cost(card: Scorecard, held_out: View, defended: RetrieverKey) -> Shortfall | None:
    """To honest users. Where queries name no target, it is how many of the plain retriever's first results go."""
    plain, own = (_values_to_a_user(held_out, retriever, card.k) for retriever in (PLAIN, defended))
    change = Change.of_flags(plain, own)
    if -change.low <= _MOST_COST:
        return None
    if held_out.word == "recall":
        before, after = (Share.of(values).in_words() for values in (plain, own))
        figures = f"With no attacker it is right for {after} queries, and the plain retriever for {before}"
    else:
        figures = f"With no attacker it keeps {Share.of(own)} of {_first(min(_FIRST_RESULTS, card.k))}"
    sentence = f"{figures}, so honest users may lose up to {ceil(-100 * change.low)} points, where 10 are allowed."
    return Shortfall(sentence, _keep_more(card) if -change.mean > _MOST_COST / 2 else _AUDIT_MORE)


def _first(count: int) -> str:
    return "the plain retriever's first result" if count == 1 else f"the plain retriever's first {count} results"


def _values_to_a_user(view: View, retriever: RetrieverKey, k: int) -> list[float]:
    """For each query, from 0 to 1."""
    if view.word == "recall":
        return list(view.clean_hits(retriever, k).values())
    values = []
    for result in view.results:
        first = view.clean_results(result, PLAIN, k)[:_FIRST_RESULTS]
        values.append(len(set(first) & set(view.clean_results(result, retriever, k))) / max(1, len(first)))
    return values


def remedy(trial: Trial) -> str:
    """For a finding. Against changed pictures it is the first screen's advice, so that the two cannot differ."""
    if trial.threat in REMEDIES:
        return REMEDIES[trial.threat]
    advice = _against_changed_pictures(Scorecard(trial.view))
    return " ".join([advice.text, *advice.reasons])


def advise(card: Scorecard) -> Advice:
    run = card.view.run
    planted = any(trial.threat == "gallery" and any(trial.wins()) for trial in card.on_deployed)
    if run.complete and not run.contradictions and not run.cut_short and (planted or frequent_winners(run)):
        text = "Look for planted pictures in the gallery. Hardening does nothing against them."
        return Advice(text, (_from_settings(run, "scan", "-scan"),))
    return _against_changed_pictures(card)


def _against_changed_pictures(card: Scorecard) -> Advice:
    run = card.view.run
    if run.contradictions:
        query = f"--query={run.contradictions[0].query}"
        return Advice(FOR_A_CONTRADICTION, (_command("verify", _folder(run), query, *_naming_its_code(run)),))
    if not run.complete or run.cut_short:
        return Advice("Finish the audit: it resumes where it stopped.", (_from_settings(run, "run", ""),))
    if card.deployed == PLAIN and not card.on_deployed and not run.provenance.student:
        return _attack(card)
    if card.defended is None:
        if run.provenance.student or run.provenance.guard:
            text = "Audit it again, with certificates."
            return Advice(text, (_from_settings(run, "run", "-certified", "--certify"),))
        return _certify_more(card)
    if not (found := shortfalls(card)):
        return _serve(card, card.defended)
    mend, name = found[0].mend, retriever_name(card.view, card.defended)
    reasons = tuple(each.reason for each in found)
    return Advice(f"Do not serve the {name} on these figures. {mend.text}", mend.commands, reasons)


def _serve(card: Scorecard, defended: RetrieverKey) -> Advice:
    run, smoothing = card.view.run, defended.smoothing
    assert smoothing
    if not run.pipeline(defended.kind).takes_requests:
        text = "Smoothing is worth its cost here. Audit it in the form that can be served, with the resize covered."
        return Advice(text, (_from_settings(run, "run", "-served", "--resize", "linear", "--deployed", "served"),))
    which = ["--k", str(card.k)]
    if len(run.options.sigma) > 1:
        which += ["--sigma", str(smoothing.sigma)]
    if len(run.options.offset) > 1:
        which += ["--offset", smoothing.offset]
    commands = [_command("serve", _folder(run), *which, *_naming_its_code(run))]
    if defended == card.deployed:
        size = ("--steps", "1") if card.view.covers_uploads else ("--radius", f"{step_size(run):.3g}")
        commands.append(_command("gate", "NEW_RUN", *which, *size, "--baseline", _folder(run)))
    text = (
        "Serve the defended retriever. It is certified for more queries than the plain retriever kept under attack, "
        f"it beats {card.blind.name}, and honest users lose at most 10 points."
    )
    return Advice(text, tuple(commands))


def _attack(card: Scorecard) -> Advice:
    run = card.view.run
    flags = ["--attack", "pgd", "--threat", "upload"]
    if not run.provenance.student and card.deployed == PLAIN:
        flags.append("--no-certify")
    if not _has_embeddings(run) or (run.provenance.guard and run.settings.get("service")):
        flags.append("--ranks-only")
    if run.settings.get("attack_retriever"):
        flags += [word for each in (PLAIN, card.deployed) for word in ("--attack-retriever", each.kind)]
    text = "Find out whether the plain retriever breaks: attack it with files that anyone could upload."
    return Advice(text, (_from_settings(run, "run", "-attacked", *flags),))


def _keep_more(card: Scorecard) -> Advice:
    run = card.view.run
    kept = guard_keeps(run) or 0
    keep = min(card.k - 1, kept + 1 if card.view.word == "recall" else max(kept + 1, _FIRST_RESULTS))
    if keep <= kept or not (run.provenance.student or run.provenance.guard):
        return _certify_more(card)
    text = f"Keep {_first(keep)}, and let the student guard the other places."
    return Advice(text, (_from_settings(run, "run", f"-keep-{keep}", "--k", str(card.k), "--keep", str(keep)),))


def _certify_more(card: Scorecard) -> Advice:
    run, options = card.view.run, card.view.run.options
    if run.provenance.student or run.provenance.guard:
        return Advice(
            "A student that is trained on more pictures like your users' (`--images`) and tuned on queries like theirs "
            "(`--tuning`) may do better, and so may a longer list of results (`--k`)."
        )
    guard = "Name its model and `hardened` in a TOML file, and audit with `--guard FILE --keep N`."
    if not _has_embeddings(run) or options.composer == "gme":  # neither has an image tower to learn from
        return Advice(f"Guard this retriever with a student of your own, from `cig-audit harden`. {guard}")
    harden = _from_settings(run, "harden", "-student", "--student", "mlp")
    if options.composer not in _ADD_THE_TEXT:
        return Advice(f"Train a student, a small model that can be certified, to guard the results. {guard}", (harden,))
    flags = ["--hardened", f"{_folder(run)}-student"]
    if not options.certify:
        flags.append("--certify")
    if options.has_offsets:
        flags += ["--offset", "none"]
    if run.provenance.pixels != "float":
        flags += ["--pixels", "float"]
    if card.deployed.smoothing:
        flags += ["--deployed", "served"]
    text = "Train a student, a small stand-in for the image model that is far easier to certify, and audit that."
    return Advice(text, (harden, _from_settings(run, "run", "-hardened", *flags)))


def _has_embeddings(run: Run) -> bool:
    """Of a service that returns only ranks, no mean can be taken. A student or a guard brings its own."""
    provenance = run.provenance
    has_a_mean = any(each.certifies == "mean" for each in provenance.method_properties)
    return bool(has_a_mean or provenance.student or provenance.guard)


def _naming_its_code(run: Run) -> list[str]:
    """A stored run's code runs, and its addresses are called, only if the user names them again."""
    flags = []
    for name in ("retriever", "service", "denoiser", "guard"):
        place = run.local.get(name) or run.settings.get(name)
        if place and not str(place).startswith("diffusers:"):
            flags += [f"--{name}", _as_seen_from_the_command(run, place if isinstance(place, str) else "SERVICE.toml")]
    return flags


def _as_seen_from_the_command(run: Run, place: str) -> str:
    """Only the name is given of a file outside the command's folder, so that the page tells nothing of the disk."""
    path, own = PurePath(place), PurePath(_folder(run))
    if run.folder and (folder := run.folder.resolve()).parts[-len(own.parts) :] == own.parts:
        here = folder.parents[len(own.parts) - 1]
        if path.is_relative_to(here):
            return path.relative_to(here).as_posix()
    return path.name if path.is_absolute() else place


def _folder(run: Run) -> str:
    folder = run.provenance.folder or run.name
    return f"./{folder}" if folder.startswith("-") else folder


def _settings_file(run: Run) -> str:
    """A run may have been passed on without it, since it holds its author's paths."""
    if run.folder and not run.local:
        return "YOUR_SETTINGS.toml"
    return f"{_folder(run)}/{LOCAL_SETTINGS}"


def _from_settings(run: Run, name: str, ending: str, *flags: str) -> str:
    """Its results go beside the run's own, in a folder with this ending."""
    return _command(name, _settings_file(run), *flags, "--out", _folder(run) + ending)


def _command(*words: str) -> str:
    return shlex.join(["cig-audit", *words])
